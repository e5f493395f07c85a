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
from . import _internals

logger = init_logger("vllm.kvferry")
ENDED_WELL = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Scheduler:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self._configs = vllm_config, kv_cache_config
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        every = kv_cache_config.kv_cache_groups
        groups = {at: _internals.describe(every[at]) for at in kv_cache_config.transfer_group_ids}
        if vllm_config.speculative_config:
            # A drafter may write a token's cache only once it knows later ones.
            groups = {at: replace(group, append_only=False) for at, group in groups.items()}
        self._groups, lookahead = groups, vllm_config.num_prefill_lookahead_tokens
        self._always_held_back = max(int(kv_cache_config.has_mamba_layers), lookahead - 1)
        sizes = tuple(groups[at].block_tokens if at in groups else 1 for at in range(len(every)))
        on_gpu = vllm_config.device_config.device_type == "cuda"
        self._sending = SendingLedger(settings, groups, sizes, on_gpu)
        self._loading = LoadingLedger(settings, groups, logger)
        # The requests in `_sending`, each with its count of preemptions.
        self._prefilling: dict[str, tuple[Any, int]] = {}
        self._workers: Workers = ()
        self._orders = Orders(step=1)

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
        digest = partial(_internals.prompt_digest, request)
        ours = Request(request.request_id, family, member, sampled, tokens, digest, params)
        if params.get("do_remote_prefill"):
            # The router's id is all that ties the two servers' requests together.
            untied = "kvferry" not in params and params.get("remote_request_id") != family
            if request.abort_immediately:
                self._loading.refuse(request.request_id, params, self._orders)
            elif untied:
                logger.warning("Ignoring kv_transfer_params that do not name this request")
            else:
                self._loading.admit(ours, sum(map(len, self._workers)), self._orders)
        elif params.get("do_remote_decode") and tokens:
            if tokens < length:
                if _internals.reads_no_cache(request):
                    return
                _internals.shorten_prompt(request, length - tokens, *self._configs)
            self._sending.admit(ours, self._orders)
            self._prefilling[request.request_id] = request, 0

    def loadable_tokens(self, request: Any) -> int | None:
        return self._loading.loadable_tokens(request.request_id)

    def load(self, request: Any, blocks: Any, missing: int) -> None:
        if request.request_id in self._loading:
            self._loading.load(request.request_id, blocks.get_block_ids(), missing, self._orders)

    def finish(
        self, request: Any, block_ids: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the pages, and the `kv_transfer_params` of the response."""
        request_id = request.request_id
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
        return keep, voucher.to_params(self._engine_id, request_id) if voucher else None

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
