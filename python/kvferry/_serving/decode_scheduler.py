"""Decides on the decode server what to claim and to load, and notes how each load went."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from logging import Logger
from typing import Any

from .blocks import BlockTable, Group, blocks_of
from .messages import Failure, NewClaim, Reports, StepMetadata, Timing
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
        self._groups, self._logger = groups, logger
        self._loads: dict[str, _Load] = {}
        # A request whose load fails may be finished before the workers' news is passed on.
        self._under_way: dict[str, _Load] = {}
        self._codec = settings.make_codec().name
        self._timings = TimingsFile(settings.timings_file, logger)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._loads

    def admit(
        self, request: Request, params: TransferParams, workers: int, metadata: StepMetadata
    ) -> None:
        """A claim is made at once, which keeps the lease alive while the request is queued."""
        answer = params.answer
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
        usable = not differing and tokens <= request.tokens
        # An answer proves only that its own sequence exists.
        early = not described or described.sampled or request.index != SequenceIndex()
        # A cache of no use is claimed too, since declining it frees its pages.
        ticket = cache_ticket(params.key, request.index, theirs)
        metadata.claims[request.id] = NewClaim(params.workers, ticket, early)
        self._loads[request.id] = _Load(params, tokens if usable else 0, workers if early else 0)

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
            metadata.declined.append(request_id)
            return
        self._under_way[request_id] = load
        starts, sizes = dict.fromkeys(self._groups, end - missing), load.params.block_tokens
        metadata.loads[request_id] = blocks_of(starts, end, table, self._groups, sizes)

    def note_reports(self, reports: Reports) -> None:
        for request_id, started in reports.started:
            if load := self._loads.get(request_id):
                load.waiting -= 1
                load.loadable = load.loadable if started else 0
        for request_id, outcome in reports.loads:
            if load := self._under_way.get(request_id):
                load.outcomes.append(outcome)

    def note_end(self, request_id: str) -> None:
        """Every worker has ended the load."""
        if (load := self._under_way.pop(request_id, None)) and load.outcomes:
            peer, streamed = str(load.params.workers[0][0]), load.params.streamed
            load.row = row_of(request_id, load.loaded, load.outcomes, self._codec, peer, streamed)
            self._timings.append(load.row)

    def finish(self, request_id: str, metadata: StepMetadata) -> dict[str, Any] | None:
        """The load's row of timings, if it has one."""
        metadata.declined.append(request_id)
        return self._loads.pop(request_id).row

    def close(self) -> None:
        self._timings.close()
