"""The connector's half in vLLM's scheduler. It only keeps books, so it never blocks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from .._serving.loading_ledger import LoadingLedger
from .._serving.messages import Orders, Reports
from .._serving.requests import Request
from .._serving.sending_ledger import SendingLedger
from .._serving.settings import Settings
from .._serving.workers import Address, Workers
from . import _internals, _specs
from ._inputs import Adapters, Placeholders, inputs_of

logger = init_logger("vllm.kvferry")
ENDED_WELL = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Scheduler:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self._configs = vllm_config, kv_cache_config
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        every = kv_cache_config.kv_cache_groups
        groups = {at: _specs.describe(every[at]) for at in kv_cache_config.transfer_group_ids}
        # A drafter may write a token's cache only once it knows later ones. And where a preemption
        # is heard of late, only a part that waits for prefill's end can still fail the load.
        hears_late = _internals.clears_pages_before_telling_of_preemption(kv_cache_config)
        all_early = all(group.append_only for group in groups.values())
        if vllm_config.speculative_config or (hears_late and all_early):
            groups = {at: replace(group, append_only=False) for at, group in groups.items()}
        self._groups, lookahead = groups, vllm_config.num_prefill_lookahead_tokens
        self._always_held_back = max(int(kv_cache_config.has_mamba_layers), lookahead - 1)
        sizes = tuple(groups[at].block_tokens if at in groups else 1 for at in range(len(every)))
        on_gpu = vllm_config.device_config.device_type == "cuda"
        self._sending = SendingLedger(settings, groups, sizes, on_gpu)
        self._loading = LoadingLedger(settings, groups, logger)
        # The requests in `_sending`, each with its count of preemptions.
        self._prefilling: dict[str, tuple[Any, int]] = {}
        self._secret = settings.secret
        self._adapters = Adapters(names_suffice=bool(settings.model_id))
        self._placeholders = Placeholders(vllm_config.model_config)
        # The requests that hold placeholders, each with how many of its tokens cannot be computed here.
        self._must_load: dict[str, int] = {}
        self._workers: Workers = ()
        self._orders = Orders(step=1)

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
        state has moved on, or a window has dropped what that token reads.
        """
        forgets = any(group.forgets_what_last_token_read(length) for group in self._groups.values())
        return max(self._always_held_back, forgets)

    def admit(self, request: Any) -> None:
        params = _params_of(request)
        length = len(request.prompt_token_ids or ())
        tokens = max(0, length - self._held_back(length))
        family, member, sampled = _internals.place_in_family(request.request_id)
        inputs = partial(inputs_of, request, self._adapters.digest(request.lora_request))
        ours = Request(request.request_id, family, member, sampled, tokens, inputs)
        if params.get("do_remote_prefill") and request.abort_immediately:
            self._loading.refuse(request.request_id, params, self._orders)
        elif params.get("do_remote_prefill"):
            self._admit_load(request, ours, params)
        elif params.get("do_remote_decode") and tokens:
            if tokens < length:
                if _internals.reads_no_cache(request):
                    return
                _internals.shorten_prompt(request, length - tokens, *self._configs)
            self._sending.admit(ours, self._orders)
            self._prefilling[request.request_id] = request, 0

    def _admit_load(self, request: Any, ours: Request, params: dict[str, Any]) -> None:
        voucher = None
        # The router's id is all that ties the two servers' requests together.
        if "kvferry" not in params and params.get("remote_request_id") != ours.family:
            logger.warning("Ignoring kv_transfer_params that do not name this request")
        else:
            voucher = self._loading.voucher(params)
        offered_media = voucher.inputs.media if voucher and voucher.inputs else ""
        lacks_media = self._placeholders.lacks_media(request, offered_media)
        if voucher:
            workers = sum(map(len, self._workers))
            self._loading.admit(
                replace(ours, lacks_media=lacks_media), voucher, workers, self._orders
            )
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
        loadable = self._loading.loadable_tokens(request.request_id)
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
        if (request_id := request.request_id) not in self._loading:
            return
        self._loading.load(request_id, blocks.get_block_ids(), missing, self._orders)
        # A window's first block is left half filled if prefill's blocks are smaller than ours.
        for part in self._orders.loads.get(request_id, {}).values():
            for index, start in part.starts.items():
                whole, rest = divmod(start, self._groups[index].block_tokens)
                if rest and self._groups[index].window:
                    _internals.keep_from_prefix_cache(
                        self._cache_manager, request_id, index, whole + 1
                    )

    def finish(
        self, request: Any, block_ids: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the pages, and the `kv_transfer_params` of the response."""
        request_id = request.request_id
        self._must_load.pop(request_id, None)
        if request_id in self._loading:
            row = self._loading.finish(request_id, self._orders)
            wanted = row and "error" not in row and _params_of(request).get("kvferry_timing")
            return False, {"kvferry_timing": row} if wanted else None
        if request_id not in self._sending:
            return False, None
        self._note_preemption(request_id)
        del self._prefilling[request_id]
        beyond = request.num_computed_tokens - len(request.prompt_token_ids)
        usable = beyond == 0 if self._always_held_back else beyond >= 0
        whole = request.status in ENDED_WELL and usable
        table = block_ids if whole else None
        keep, voucher = self._sending.finish(request_id, table, self._workers, self._orders)
        return keep, voucher.to_params(
            self._engine_id, request_id, self._secret
        ) if voucher else None

    def _note_preemption(self, request_id: str) -> None:
        request, known = self._prefilling[request_id]
        if request.num_preemptions > known:
            self._prefilling[request_id] = request, request.num_preemptions
            self._orders.preempted.append(request_id)

    def take_orders(self, output: Any) -> Orders:
        for request_id, (request, _) in self._prefilling.items():
            self._note_preemption(request_id)
            if scheduled := output.num_scheduled_tokens.get(request_id):
                table = partial(_internals.block_table, output, request_id)
                end = request.num_computed_tokens + scheduled
                self._sending.schedule(request_id, end, table, self._orders)
        orders, self._orders = self._orders, Orders(step=self._orders.step + 1)
        orders.idle = not output.total_num_scheduled_tokens
        return orders

    def note_results(self, reports: Reports | None, ended_loads: set[str]) -> None:
        if reports:
            self._loading.note_reports(reports)
        for request_id in ended_loads:
            self._loading.note_end(request_id)

    def close(self) -> None:
        self._loading.close()


def _params_of(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
