"""Decides on the decode server what to claim and to load, and notes how each request went."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from logging import Logger
from typing import Any

from .blocks import BlockTable, Group, blocks_of
from .messages import Failure, Holding, NewClaim, Reports, StepMetadata, Timing
from .metrics import Observation
from .requests import Request
from .settings import Settings
from .tickets import SequenceIndex, cache_ticket, refusal_ticket
from .timings import TimingsFile, row_of
from .transfer_params import TransferParams


@dataclass
class _Load:
    """A request that holds a claim, or has held one."""

    params: TransferParams
    # The tokens that it can load. None are left after its first allocation, since by the time of a
    # preemption the prefill server's pages are long gone.
    loadable: int
    # How many workers have yet to see prefill start.
    waiting: int
    allocated: bool = False
    loaded: int = 0
    outcomes: list[Timing | Failure] = field(default_factory=list)
    row: dict[str, Any] | None = None


class DecodeScheduler:
    def __init__(self, settings: Settings, groups: Mapping[int, Group], logger: Logger) -> None:
        self._settings, self._groups, self._logger = settings, groups, logger
        self._loads: dict[str, _Load] = {}
        # A request whose load fails may be finished before the workers' news is passed on.
        self._under_way: dict[str, _Load] = {}
        # Until a request runs: its outcome and reason as things stand.
        self._outcomes: dict[str, tuple[str, str]] = {}
        self._codec = settings.make_codec()
        self._timings = TimingsFile(settings.timings_file, logger)
        self._said: set[str] = set()
        self.observations: list[Observation] = []

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._loads

    def admit_without_cache(self, request_id: str, outcome: str, reason: str) -> None:
        self._outcomes[request_id] = outcome, reason
        if reason == "no_parameters":
            self._say_once("A request has come without kv_transfer_params, so it is computed here")

    def admit(
        self,
        request: Request,
        params: TransferParams,
        workers: int,
        cached: int | None,
        follows_sample: bool,
        offer_prefix: Callable[[str], bool],
        metadata: StepMetadata,
    ) -> None:
        """A claim is made at once, which keeps the lease alive while the request is queued.

        `cached` is the prefix that this server holds, or `None` if it cannot compute the rest.
        `offer_prefix` is given the request's ticket, and says whether it has offered that prefix.
        """
        answer, id = params.answer, request.id
        self._outcomes[id] = "local", "sample" if request.index.sample else "short"
        if answer and request.index.sample and not answer.sampled:
            return  # The router asked prefill for one sample only.
        described = answer if request.index.prompt == 0 else None
        if not (tokens := described.tokens if described else request.tokens):
            return
        ours = request.inputs(min(tokens, request.tokens))
        if request.lacks_media and answer:
            ours = ours._replace(media=answer.inputs.media)
        theirs = described.inputs if described else ours
        differing = ours.differences(theirs)
        if max(self._groups, default=0) >= len(params.block_tokens):
            differing.append("cache groups")
        if differing:
            words = " and ".join(differing)
            self._logger.warning("The offered cache is not this prompt's: they differ in %s", words)
        if self._settings.stream and not params.streamed:
            self._say_once(
                "kvferry's stream is set here but not on a prefill server, which decides it"
            )
        # An answer proves only that its own sequence exists.
        early = not described or described.sampled or request.index != SequenceIndex()
        # A cache of no use is claimed too, since declining it frees its pages.
        ticket = cache_ticket(params.key, request.index, theirs)
        claim = NewClaim(params.workers, ticket, early)
        is_short = cached is not None and tokens - cached <= self._settings.local_prefill_tokens
        if differing or tokens > request.tokens:
            self._outcomes[id] = "fell_back", "other_prompt"
        elif request.reads_no_cache:
            self._outcomes[id] = "local", "prompt_logprobs"
            self._say_once("Both servers compute a prompt whose log-probabilities are asked for")
        elif not (follows_sample or (is_short and not answer)):
            self._outcomes[id] = "loaded", ""
        loads = self._outcomes[id][0] == "loaded"
        if not answer and cached is not None and not request.reads_no_cache:
            offered = loads and cached > 0 and offer_prefix(ticket)
            claim = replace(
                claim, holding=Holding(cached, not loads, offered, not self._codec.exact)
            )
        metadata.claims[id] = claim
        self._loads[id] = _Load(params, tokens * loads, workers * (early and loads))
        if not loads:
            metadata.declined.append(id)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._logger.warning(text)

    def refuse(self, request_id: str, params: TransferParams, metadata: StepMetadata) -> None:
        """Frees the prefill server's pages for an HTTP request that this server has refused."""
        metadata.claims[request_id] = NewClaim(params.workers, refusal_ticket(params.key), True)
        metadata.declined.append(request_id)

    def loadable_tokens(self, request_id: str) -> int | None:
        """`None` until prefill has begun, so that no page is taken while it queues the request."""
        load = self._loads.get(request_id)
        if not (load and load.loadable):
            return 0
        return None if load.waiting else load.loadable

    def load(
        self, request_id: str, table: BlockTable, missing: int, metadata: StepMetadata
    ) -> None:
        """The request has its blocks, of which the last `missing` tokens are to be loaded."""
        load = self._loads[request_id]
        if load.allocated:
            return
        end, load.loadable, load.allocated, load.loaded = load.loadable, 0, True, missing
        if not missing:
            if end:
                self._outcomes[request_id] = "local", "cached"
            metadata.declined.append(request_id)
            return
        self._under_way[request_id] = load
        starts, sizes = dict.fromkeys(self._groups, end - missing), load.params.block_tokens
        metadata.loads[request_id] = blocks_of(starts, end, table, self._groups, sizes)

    def note_reports(self, reports: Reports) -> None:
        for request_id, fault in reports.started:
            if (load := self._loads.get(request_id)) and load.waiting:
                load.waiting -= 1
                if fault and load.loadable:
                    load.loadable, self._outcomes[request_id] = 0, ("fell_back", fault)
        for request_id, outcome in reports.loads:
            if load := self._under_way.get(request_id):
                load.outcomes.append(outcome)
                if isinstance(outcome, Failure) and request_id in self._outcomes:
                    self._outcomes[request_id] = "fell_back", outcome.reason

    def note_end(self, request_id: str) -> None:
        """Every worker has ended the load."""
        if (load := self._under_way.pop(request_id, None)) and load.outcomes:
            peer, streamed = str(load.params.workers[0][0]), load.params.streamed
            codec = self._codec.name
            load.row = row_of(request_id, load.loaded, load.outcomes, codec, peer, streamed)
            self._timings.append(load.row)

    def note_running(self, request_id: str, uncached: int) -> None:
        """The request is about to compute this many tokens of its prompt."""
        if not (settled := self._outcomes.pop(request_id, None)):
            return
        outcome, reason = settled
        self.observations.append((f"requests,{outcome},{reason}", 1))
        # Without parameters, no other server need have seen the request.
        if (outcome == "fell_back" and reason != "no_parameters") or reason == "prompt_logprobs":
            why = outcome if outcome == "fell_back" else reason
            self.observations.append((f"recomputed_tokens,{why}", uncached))

    def finish(self, request_id: str, metadata: StepMetadata) -> dict[str, Any] | None:
        """The load's row of timings, if it has one."""
        if load := self._loads.pop(request_id, None):
            metadata.declined.append(request_id)
        return load.row if load else None

    def note_unrun(self, request_id: str, failed: bool) -> None:
        """The request has ended. Unless it has run, this is its outcome."""
        if settled := self._outcomes.pop(request_id, None):
            reason = settled[1] if settled[0] == "fell_back" else "other"
            self.observations.append(
                (f"requests,failed,{reason}" if failed else "requests,aborted,", 1)
            )

    def close(self) -> None:
        self._timings.close()
