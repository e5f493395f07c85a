"""The connector's half in vLLM's scheduler. It does no I/O, so it never blocks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from .._serving.adapters import Adapters
from .._serving.blocks import blocks_of
from .._serving.decode_scheduler import DecodeScheduler
from .._serving.messages import NewReturn, Reports, StepMetadata
from .._serving.metrics import Observation
from .._serving.prefill_scheduler import PrefillScheduler
from .._serving.requests import Request
from .._serving.settings import Settings
from .._serving.transfer_params import TransferParams
from .._serving.turns import Turns, marks_of
from .._serving.workers import Address, Workers
from . import _internals, _specs
from ._inputs import Placeholders, adapter_digest, inputs_of
from ._prefixes import Prefixes
from ._router import from_router, to_router

logger = init_logger("vllm.kvferry")
SUCCEEDED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Scheduler:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self._configs = vllm_config, kv_cache_config
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        every = kv_cache_config.kv_cache_groups
        groups = {at: _specs.describe(every[at]) for at in kv_cache_config.transfer_group_ids}
        # Whether all that one sample has loaded is a prefix hit for the others.
        self._samples_share = vllm_config.cache_config.enable_prefix_caching and all(
            group.append_only for group in groups.values()
        )
        # A drafter may write a token's cache only once it knows later ones.
        if vllm_config.speculative_config:
            groups = {at: replace(group, append_only=False) for at, group in groups.items()}
        self._groups, lookahead = groups, vllm_config.num_prefill_lookahead_tokens
        has_state = kv_cache_config.has_mamba_layers or any(map(_specs.is_ring, every))
        self._always_held_back = max(int(has_state), lookahead - 1)
        sizes = tuple(groups[at].block_tokens if at in groups else 1 for at in range(len(every)))
        hears_late = _internals.clears_pages_before_telling_of_preemption(kv_cache_config)
        self._prefill = PrefillScheduler(settings, groups, sizes, hears_late)
        self._decode = DecodeScheduler(settings, groups, logger)
        # The requests that are being sent, each with its count of preemptions.
        self._prefilling: dict[str, tuple[Any, int]] = {}
        self._turns = Turns(settings, max(sizes, default=1))
        # Those of them that decode computes, and that end after the next step.
        self._unneeded: set[str] = set()
        # The decode server's requests that have yet to run, each with the sample that it waits for.
        self._unrun: dict[str, tuple[Any, str | None]] = {}
        # The first of each prompt's samples among them.
        self._first_samples: dict[tuple[str, int], str] = {}
        # Those that have ended since, each with whether it failed. The workers' news may come later.
        self._ended_unrun: list[tuple[str, bool]] = []
        self._observations: list[Observation] = []
        self._is_consumer = vllm_config.kv_transfer_config.is_kv_consumer
        self._settings = settings
        self._adapters = Adapters(bool(settings.model_id), logger)
        self._placeholders = Placeholders(vllm_config.model_config)
        # The requests that hold placeholders, each with how many of its tokens cannot be computed here.
        self._must_load: dict[str, int] = {}
        self._workers: Workers = ()
        self._metadata = StepMetadata(step=1)

    def bind(self, cache_manager: Any) -> None:
        self._cache_manager, self._vllm = cache_manager, _internals.calling_scheduler()
        self._prefixes = Prefixes(cache_manager, self._groups)

    def learn_workers(self, by_place: dict[tuple[int, int], Address]) -> None:
        stages, degree = (last + 1 for last in max(by_place))
        self._workers = tuple(
            tuple(by_place[stage, rank] for rank in range(degree)) for stage in range(stages)
        )
        self._turns.workers = stages * degree

    def _held_back(self, length: int) -> int:
        """How many of a prompt's last tokens prefill leaves to decode.

        Decode computes the last token in any case. It cannot do so a second time once recurrent
        state or a ring has moved on, or a window has dropped what that token reads.
        """
        forgets = any(group.forgets_what_last_token_read(length) for group in self._groups.values())
        return max(self._always_held_back, forgets)

    def admit(self, request: Any) -> None:
        params = _params_of(request)
        length = len(request.prompt_token_ids or ())
        tokens = max(0, length - self._held_back(length))
        http_request_id, index, sampled = _internals.place_in_http_request(request.request_id)
        inputs = partial(inputs_of, request, adapter_digest(self._adapters, request.lora_request))
        # Both servers can still name such a request by its prompt.
        if by_prompt := _internals.has_id_of_its_own(http_request_id) and bool(params):
            http_request_id = " ".join(inputs(tokens))
        ours = Request(request.request_id, http_request_id, index, sampled, tokens, inputs)
        if params.get("do_remote_prefill") and request.abort_immediately:
            if refused := self._parse(params, None):
                self._decode.refuse(request.request_id, refused, self._metadata)
        elif params.get("do_remote_prefill"):
            self._admit_load(request, ours, self._parse(params, http_request_id, by_prompt))
            # Its block hashes do not tell one medium from another.
            if ours.id in self._must_load:
                _internals.share_no_prefix(request)
        elif params.get("do_remote_decode"):
            self._admit_prefill(request, ours, params.get("kvferry_in_turn") is True)
        elif self._is_consumer:
            asked = params.get("kvferry_compute_here") is True
            outcome = ("local", "asked") if asked else ("fell_back", "no_parameters")
            self._decode.admit_without_cache(request.request_id, *outcome)
            self._unrun[request.request_id] = request, None

    def _admit_prefill(self, request: Any, ours: Request, in_turn: bool) -> None:
        held_back = len(request.prompt_token_ids or ()) - ours.tokens
        if not ours.tokens or (held_back and _internals.reads_no_cache(request)):
            return
        if held_back:
            _internals.shorten_prompt(request, held_back, *self._configs)
        self._prefill.admit(ours, self._metadata)
        self._prefilling[ours.id] = request, 0
        if self._settings.stream and not _internals.reads_no_cache(request):
            self._turns.admit(ours.id, request.prompt_token_ids, self._metadata.step, in_turn)

    def _parse(
        self, params: dict[str, Any], http_request_id: str | None, by_prompt: bool = False
    ) -> TransferParams | None:
        try:
            return from_router(params, http_request_id, self._settings, by_prompt)
        except ValueError as error:
            logger.warning("Ignoring kv_transfer_params, and computing the prompt: %r", error)
            return None

    def _admit_load(self, request: Any, ours: Request, params: TransferParams | None) -> None:
        offered_media = params.answer.inputs.media if params and params.answer else ""
        lacks_media = self._placeholders.lacks_media(request, offered_media)
        if lacks_media or self._placeholders.may_be_made_up(request, offered_media):
            length = request.num_prompt_tokens
            placed = _internals.can_place_tokens_after_media(request, self._configs[0])
            usable = placed and not _internals.reads_no_cache(request)
            end = self._placeholders.end(request) or length - 1
            self._must_load[request.request_id] = end if usable else length
        can_compute, reads = ours.id not in self._must_load, not _internals.reads_no_cache(request)
        first, shares = None, ours.sampled and self._samples_share and can_compute and reads
        if shares:
            first = self._first_samples.setdefault(
                (ours.http_request_id, ours.index.prompt), ours.id
            )
        self._unrun[ours.id] = request, None if first == ours.id else first
        if not params:
            return self._decode.admit_without_cache(ours.id, "fell_back", "bad_parameters")
        if params.streamed and first in (None, ours.id):
            self._metadata.conversations += marks_of(request.prompt_token_ids or ())
        self._decode.admit(
            replace(ours, lacks_media=lacks_media, reads_no_cache=not reads),
            params,
            sum(map(len, self._workers)),
            self._prefixes.cached_tokens(request) if can_compute else None,
            first not in (None, ours.id),
            partial(self._prefixes.offer, request, self._metadata),
            self._metadata,
        )

    def loadable_tokens(self, request: Any, cached: int) -> int | None:
        """`None` while the request cannot be scheduled."""
        if (request_id := request.request_id) in self._prefilling:
            if request_id in self._unneeded:
                return None
            return self._turns.prefix_to_pull(request_id, cached, self._metadata.step)
        # Once the first sample runs, its blocks are in the prefix cache.
        if request_id in self._unrun and self._unrun[request_id][1] in self._unrun:
            return None
        if (loadable := self._decode.loadable_tokens(request_id)) is not None:
            self._prefixes.release(request_id, self._metadata)
            self._prefixes.make_room(request.num_tokens - cached, self._metadata)
        if not (needed := self._must_load.get(request.request_id)):
            return loadable
        # The last token is computed in any case.
        can_be_covered = needed < request.num_prompt_tokens
        if can_be_covered and (loadable is None or needed <= max(loadable, cached)):
            return loadable
        logger.error(
            "Failing %r: it has only placeholders for its media, and no cache that covers them",
            request.request_id,
        )
        _internals.fail_after_next_step(self._vllm, request_id)
        _internals.let_connector_hold_back(request)
        return None

    def load(self, request: Any, blocks: Any, missing: int) -> None:
        if (request_id := request.request_id) in self._prefilling:
            return self._pull_prefix(request, blocks, missing)
        if request_id not in self._decode:
            return
        self._decode.load(request_id, blocks.get_block_ids(), missing, self._metadata)
        # A window's first block is left half filled if prefill's blocks are smaller than ours.
        loaded = self._metadata.loads.get(request_id)
        for index, start in loaded.starts.items() if loaded else ():
            whole, rest = divmod(start, self._groups[index].block_tokens)
            if rest and self._groups[index].window:
                _internals.keep_from_prefix_cache(self._cache_manager, request_id, index, whole + 1)

    def _pull_prefix(self, request: Any, blocks: Any, missing: int) -> None:
        request_id, holding = request.request_id, self._turns.holding(request.request_id)
        timeout_s = self._turns.begin(request_id, missing)
        if not (missing and holding):
            return
        end = min(holding.tokens, request.num_prompt_tokens - 1)
        starts = dict.fromkeys(self._groups, end - missing)
        pulled = blocks_of(starts, end, blocks.get_block_ids(), self._groups)
        self._metadata.returns[request_id] = NewReturn(pulled, timeout_s)
        # What is computed from lossy pages is not exact either.
        for index in self._groups if holding.lossy else ():
            _internals.keep_from_prefix_cache(
                self._cache_manager, request_id, index, request.num_tokens
            )

    def finish(
        self, request: Any, block_ids: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the pages, and the `kv_transfer_params` of the response."""
        request_id = request.request_id
        self._must_load.pop(request_id, None)
        if request_id not in self._prefilling:
            self._prefixes.release(request_id, self._metadata)
            if self._forget_unrun(request_id):
                self._ended_unrun.append(
                    (request_id, request.status == RequestStatus.FINISHED_ERROR)
                )
            row = self._decode.finish(request_id, self._metadata)
            wanted = row and "error" not in row and _params_of(request).get("kvferry_timing")
            return False, {"kvferry_timing": row} if wanted else None
        if computed_twice := self._turns.finish(request_id, request.status in SUCCEEDED):
            self._observations.append(("recomputed_tokens,not_pulled", computed_twice))
        self._note_preemption(request_id)
        del self._prefilling[request_id]
        beyond = request.num_computed_tokens - len(request.prompt_token_ids)
        usable = beyond == 0 if self._always_held_back else beyond >= 0
        whole = request.status in SUCCEEDED and usable
        if request_id in self._unneeded and request.status == RequestStatus.FINISHED_ERROR:
            _internals.turn_failure_into_success(request)
        self._unneeded.discard(request_id)
        if self._prefill.withdraw(request_id, self._metadata):
            return False, None
        table = block_ids if whole else None
        params = self._prefill.finish(request_id, table, self._workers, self._metadata)
        if not params:
            return True, None
        return True, to_router(params, self._engine_id, request_id, self._settings.secret)

    def _forget_unrun(self, request_id: str) -> bool:
        if not self._unrun.pop(request_id, None):
            return False
        if self._first_samples:
            self._first_samples = {
                at: it for at, it in self._first_samples.items() if it != request_id
            }
        return True

    def _note_preemption(self, request_id: str) -> None:
        request, known = self._prefilling[request_id]
        if request.num_preemptions > known:
            self._prefilling[request_id] = request, request.num_preemptions
            self._prefill.preempt(request_id, self._metadata)

    def take_metadata(self, output: Any) -> StepMetadata:
        for request_id, (request, _) in self._prefilling.items():
            self._note_preemption(request_id)
            if scheduled := output.num_scheduled_tokens.get(request_id):
                table = partial(_internals.block_table, output, request_id)
                end = request.num_computed_tokens + scheduled
                self._prefill.schedule(request_id, end, table, self._metadata)
        self._note_scheduled(output.num_scheduled_tokens)
        self._prefixes.make_room(0, self._metadata)
        metadata, self._metadata = self._metadata, StepMetadata(step=self._metadata.step + 1)
        metadata.idle = not output.total_num_scheduled_tokens
        return metadata

    def _note_scheduled(self, scheduled: dict[str, int]) -> None:
        spans, step = {}, self._metadata.step
        for request_id, tokens in scheduled.items():
            self._prefixes.last_busy_step = step
            if request_id in self._prefilling:
                start = self._prefilling[request_id][0].num_computed_tokens
                spans[request_id] = start, start + tokens
            elif request_id in self._unrun:
                request = self._unrun[request_id][0]
                self._forget_unrun(request_id)
                self._decode.note_running(
                    request_id, request.num_prompt_tokens - request.num_computed_tokens
                )
        self._turns.note_step(step, spans)

    def note_results(self, reports: Reports | None, ended_loads: set[str]) -> None:
        if reports:
            self._decode.note_reports(reports)
            self._turns.note_reports(reports)
        for request_id, holding, _ in reports.holdings if reports else ():
            if holding.computes and self._turns.holding(request_id):
                self._unneeded.add(request_id)
                _internals.fail_after_next_step(self._vllm, request_id)
        for request_id in ended_loads:
            self._decode.note_end(request_id)
            if pulled := self._turns.end_pull(request_id):
                self._observations.append(("returned_tokens", pulled))
            elif pulled == 0:
                _internals.compute_instead_of_load(self._vllm, self._prefilling[request_id][0])

    def take_observations(self) -> list[Observation]:
        for request_id, failed in self._ended_unrun:
            self._decode.note_unrun(request_id, failed)
        taken = self._observations + self._decode.observations
        self._observations, self._decode.observations, self._ended_unrun = [], [], []
        return taken

    def close(self) -> None:
        self._decode.close()


def _params_of(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
