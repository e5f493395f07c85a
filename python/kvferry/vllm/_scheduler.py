"""The connector's half in vLLM's scheduler. It does no I/O, so it never blocks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from .._serving.adapters import Adapters
from .._serving.decode_scheduler import DecodeScheduler
from .._serving.messages import Reports, StepMetadata
from .._serving.prefill_scheduler import PrefillScheduler
from .._serving.requests import Request
from .._serving.settings import Settings
from .._serving.transfer_params import TransferParams
from .._serving.workers import Address, Workers
from . import _internals, _specs
from ._inputs import Placeholders, adapter_digest, inputs_of
from ._router import from_router, to_router

logger = init_logger("vllm.kvferry")
SUCCEEDED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Scheduler:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self._configs = vllm_config, kv_cache_config
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        every = kv_cache_config.kv_cache_groups
        groups = {at: _specs.describe(every[at]) for at in kv_cache_config.transfer_group_ids}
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
        self._settings = settings
        self._adapters = Adapters(bool(settings.model_id), logger)
        self._placeholders = Placeholders(vllm_config.model_config)
        # The requests that hold placeholders, each with how many of its tokens cannot be computed here.
        self._must_load: dict[str, int] = {}
        self._workers: Workers = ()
        self._metadata = StepMetadata(step=1)

    def bind(self, cache_manager: Any) -> None:
        self._cache_manager, self._to_fail = cache_manager, _internals.requests_to_fail()

    def learn_workers(self, by_place: dict[tuple[int, int], Address]) -> None:
        stages, degree = (last + 1 for last in max(by_place))
        self._workers = tuple(
            tuple(by_place[stage, rank] for rank in range(degree)) for stage in range(stages)
        )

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
        ours = Request(request.request_id, http_request_id, index, sampled, tokens, inputs)
        if params.get("do_remote_prefill") and request.abort_immediately:
            if refused := self._parse(params, None):
                self._decode.refuse(request.request_id, refused, self._metadata)
        elif params.get("do_remote_prefill"):
            self._admit_load(request, ours, self._parse(params, http_request_id))
        elif params.get("do_remote_decode") and tokens:
            if tokens < length:
                if _internals.reads_no_cache(request):
                    return
                _internals.shorten_prompt(request, length - tokens, *self._configs)
            self._prefill.admit(ours, self._metadata)
            self._prefilling[request.request_id] = request, 0

    def _parse(self, params: dict[str, Any], http_request_id: str | None) -> TransferParams | None:
        try:
            return from_router(params, http_request_id, self._settings)
        except ValueError as error:
            logger.warning("Ignoring kv_transfer_params, and computing the prompt: %r", error)
            return None

    def _admit_load(self, request: Any, ours: Request, params: TransferParams | None) -> None:
        offered_media = params.answer.inputs.media if params and params.answer else ""
        lacks_media = self._placeholders.lacks_media(request, offered_media)
        if params:
            ours, workers = replace(ours, lacks_media=lacks_media), sum(map(len, self._workers))
            self._decode.admit(ours, params, workers, self._metadata)
        if lacks_media or self._placeholders.may_be_made_up(request, offered_media):
            length = request.num_prompt_tokens
            placed = _internals.can_place_tokens_after_media(request, self._configs[0])
            usable = placed and not _internals.reads_no_cache(request)
            end = self._placeholders.end(request) or length - 1
            self._must_load[request.request_id] = end if usable else length
            # Its block hashes do not tell one medium from another.
            _internals.share_no_prefix(request)

    def loadable_tokens(self, request: Any, cached: int) -> int | None:
        """`None` while the request cannot be scheduled."""
        loadable = self._decode.loadable_tokens(request.request_id)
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
        self._to_fail.add(request.request_id)
        _internals.let_connector_hold_back(request)
        return None

    def load(self, request: Any, blocks: Any, missing: int) -> None:
        if (request_id := request.request_id) not in self._decode:
            return
        self._decode.load(request_id, blocks.get_block_ids(), missing, self._metadata)
        # A window's first block is left half filled if prefill's blocks are smaller than ours.
        loaded = self._metadata.loads.get(request_id)
        for index, start in loaded.starts.items() if loaded else ():
            whole, rest = divmod(start, self._groups[index].block_tokens)
            if rest and self._groups[index].window:
                _internals.keep_from_prefix_cache(self._cache_manager, request_id, index, whole + 1)

    def finish(
        self, request: Any, block_ids: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the pages, and the `kv_transfer_params` of the response."""
        request_id = request.request_id
        self._must_load.pop(request_id, None)
        if request_id in self._decode:
            row = self._decode.finish(request_id, self._metadata)
            wanted = row and "error" not in row and _params_of(request).get("kvferry_timing")
            return False, {"kvferry_timing": row} if wanted else None
        if request_id not in self._prefilling:
            return False, None
        self._note_preemption(request_id)
        del self._prefilling[request_id]
        beyond = request.num_computed_tokens - len(request.prompt_token_ids)
        usable = beyond == 0 if self._always_held_back else beyond >= 0
        whole = request.status in SUCCEEDED and usable
        table = block_ids if whole else None
        params = self._prefill.finish(request_id, table, self._workers, self._metadata)
        if not params:
            return True, None
        return True, to_router(params, self._engine_id, request_id, self._settings.secret)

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
        metadata, self._metadata = self._metadata, StepMetadata(step=self._metadata.step + 1)
        metadata.idle = not output.total_num_scheduled_tokens
        return metadata

    def note_results(self, reports: Reports | None, ended_loads: set[str]) -> None:
        if reports:
            self._decode.note_reports(reports)
        for request_id in ended_loads:
            self._decode.note_end(request_id)

    def close(self) -> None:
        self._decode.close()


def _params_of(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
