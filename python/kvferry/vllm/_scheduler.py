"""The connector's half in the scheduler. It only keeps books, so it never blocks."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from ._groups import transfer_groups
from ._messages import Address, Blocks, Orders, Timing, Timings
from ._params import Voucher, prompt_digest
from ._settings import Settings

logger = init_logger("vllm.kvferry")
PLACEHOLDER_BLOCK = 0
ENDED_WELL = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Load:
    """A request that holds a claim, or has held one."""

    voucher: Voucher
    fits_prompt: bool
    # Until its first allocation. After a preemption the prefill server's pages are long gone.
    pending: bool = True
    tokens: int = 0
    timings: list[Timing] = field(default_factory=list)
    row: dict[str, Any] | None = None


class Scheduler:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self._settings = settings
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        self._groups = transfer_groups(kv_cache_config)
        # Recurrent state cannot be wound back, so the decode server computes the last token itself.
        lookahead = vllm_config.num_prefill_lookahead_tokens
        self._held_back = max(int(kv_cache_config.has_mamba_layers), lookahead - 1)
        self._workers: tuple[tuple[Address, ...], ...] = ()
        self._loads: dict[str, _Load] = {}
        self._orders = Orders()
        self._codec = settings.make_codec().name
        if settings.timings_file:
            open(settings.timings_file, "a").close()

    def learn_workers(self, by_place: dict[tuple[int, int], Address]) -> None:
        stages, degree = (last + 1 for last in max(by_place))
        self._workers = tuple(
            tuple(by_place[stage, rank] for rank in range(degree)) for stage in range(stages)
        )

    def admit(self, request: Any) -> None:
        """A claim is made at once, which keeps the lease alive while the request is queued."""
        params = _params_of(request)
        if params.get("do_remote_prefill"):
            try:
                voucher = Voucher.from_params(params, self._settings)
            except ValueError as error:
                logger.warning("Ignoring kv_transfer_params, and computing the prompt: %r", error)
                return
            fits = (
                voucher.tokens <= len(request.prompt_token_ids or ()) - self._held_back
                and prompt_digest(request, voucher.tokens) == voucher.digest
            )
            self._loads[request.request_id] = _Load(voucher, fits)
            self._orders.claims[request.request_id] = voucher
        elif params.get("do_remote_decode") and self._held_back:
            self._hold_back(request)

    def _hold_back(self, request: Any) -> None:
        count = self._held_back
        if len(request.prompt_token_ids or ()) > count and not request.skip_reading_prefix_cache:
            del request.prompt_token_ids[-count:]
            del request._all_token_ids[-count:]
            request.num_prompt_tokens -= count
            request.max_tokens = 1

    def loadable_tokens(self, request: Any) -> int:
        load = self._loads.get(request.request_id)
        return load.voucher.tokens if load and load.pending and load.fits_prompt else 0

    def load(self, request: Any, blocks: Any, external_tokens: int) -> None:
        load = self._loads.get(request.request_id)
        if not load or not load.pending:
            return
        load.pending, load.tokens = False, external_tokens
        if not load.fits_prompt:
            logger.warning("The offered cache is not this prompt's; computing the prompt instead")
        if external_tokens:
            end = load.voucher.tokens
            missing = self._blocks(blocks.get_block_ids(), end - external_tokens, end)
            self._orders.loads[request.request_id] = missing
        else:
            self._orders.drops.append(request.request_id)

    def finish(
        self, request: Any, block_ids: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the pages, and the `kv_transfer_params` of the response."""
        params = _params_of(request)
        if load := self._loads.pop(request.request_id, None):
            self._orders.drops.append(request.request_id)
            wanted = load.row and params.get("kvferry_timing")
            return False, {"kvferry_timing": load.row} if wanted else None

        tokens = min(request.num_computed_tokens, len(request.prompt_token_ids or ()))
        state_has_moved_on = self._held_back and request.num_computed_tokens > tokens
        if not params.get("do_remote_decode") or request.status not in ENDED_WELL:
            return False, None
        if not tokens or state_has_moved_on:
            return False, None
        digest = prompt_digest(request, tokens)
        voucher = Voucher(secrets.token_hex(16), tokens, digest, self._workers)
        self._orders.offers[request.request_id] = voucher.ticket, self._blocks(block_ids, 0, tokens)
        return True, voucher.to_params(self._engine_id, request.request_id)

    def _blocks(self, block_ids: Sequence[list[int]], start: int, end: int) -> Blocks:
        """The blocks that hold the tokens from `start` to `end`, and the state after them."""
        groups = {}
        for group, described in self._groups.items():
            ids, size = block_ids[group], described.block_size
            if described.scratch_blocks is not None:
                groups[group] = 0, [ids[max(0, len(ids) - 1 - described.scratch_blocks)]]
                continue
            first, last = start // size, -(-end // size)
            while first < last and ids[first] == PLACEHOLDER_BLOCK:
                first += 1  # It has left the sliding window.
            if first < last:
                groups[group] = first, ids[first:last]
        return Blocks(end, groups)

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def note_results(self, output: Any) -> None:
        if isinstance(output.kv_connector_worker_meta, Timings):
            for request_id, timing in output.kv_connector_worker_meta.parts:
                if request_id in self._loads:
                    self._loads[request_id].timings.append(timing)
        for request_id in (output.finished_recving or set()) - output.failed_recving:
            if (load := self._loads.get(request_id)) and load.timings:
                load.row = _row(request_id, load, self._codec)
                self._write(load.row)

    def _write(self, row: dict[str, Any]) -> None:
        if not self._settings.timings_file:
            return
        try:
            # One write of one line, so that several servers can share a file.
            with open(self._settings.timings_file, "ab", buffering=0) as file:
                file.write(json.dumps(row).encode() + b"\n")
        except OSError as error:
            logger.warning_once("Cannot write the timings file: %s", str(error))


def _params_of(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def _row(request_id: str, load: _Load, codec: str) -> dict[str, Any]:
    """All workers' parts as one row of the transfer format."""
    parts = load.timings
    first = min(parts, key=lambda part: (part.bytes == 0, part.started))
    asked, landed = min(part.asked for part in parts), max(part.landed for part in parts)
    known = max(part.known for part in parts)
    total, wire = known - asked, landed - first.started
    return {
        "input_tokens_est": load.tokens,
        "total_bytes": sum(part.bytes for part in parts),
        "pure_transfer_s": wire,
        "rx_total_s": total,
        "rx_overhead_s": total - wire,
        "rx_t_start_unix": asked,
        "send_t_start_unix": first.sent,
        "req_ids": [request_id],
        "transport": first.transport,
        "queue_s": first.started - asked,
        "wire_s": wire,
        "completion_s": known - landed,
        "codec": codec,
        "wire_bytes": sum(part.wire_bytes for part in parts),
    }
