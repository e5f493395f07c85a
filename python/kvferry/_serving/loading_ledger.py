"""The decode side's books: what to claim, what to load, and how each load went."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from logging import Logger
from typing import Any

from .blocks import BlockTable, Group, blocks_of
from .messages import Failure, Orders, Reports, Timing
from .requests import Request
from .settings import Settings
from .streams import Member, Part, Stream, refusal_ticket
from .timings import TimingsFile, row_of
from .vouchers import Voucher


@dataclass
class _Load:
    """A request that holds a claim, or has held one."""

    voucher: Voucher
    # Empty if the offered cache is of no use.
    parts: list[Part]
    # How many workers have yet to find the stream.
    searching: int = 0
    # Until its first allocation. After a preemption the prefill server's pages are long gone.
    pending: bool = True
    tokens: int = 0
    outcomes: list[Timing | Failure] = field(default_factory=list)
    row: dict[str, Any] | None = None


class LoadingLedger:
    def __init__(self, settings: Settings, groups: Mapping[int, Group], logger: Logger) -> None:
        self._settings, self._groups, self._logger = settings, groups, logger
        self._loads: dict[str, _Load] = {}
        # A request whose load fails may be finished before the workers' news is passed on.
        self._under_way: dict[str, _Load] = {}
        self._codec = settings.make_codec().name
        self._timings = TimingsFile(settings.timings_file, logger)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._loads

    def voucher(self, params: dict[str, Any]) -> Voucher | None:
        try:
            voucher = Voucher.from_params(params, self._settings)
            paging = voucher.paging
            early = [self._groups.get(index) for index in paging.early_groups]
            if max(self._groups, default=0) >= len(paging.block_tokens) or not all(early):
                raise ValueError("they are from a server with other cache groups")
        except ValueError as error:
            self._logger.warning("Ignoring kv_transfer_params, and computing the prompt: %r", error)
            return None
        return voucher

    def admit(self, request: Request, voucher: Voucher, workers: int, orders: Orders) -> None:
        """A claim is made at once, which keeps the lease alive while the request is queued."""
        single, first = voucher.single, request.member == Member()
        if single and request.member.sample and not voucher.sampled:
            return  # The router asked prefill for one sample only.
        single = single if first and not voucher.sampled else None
        if not (single or request.tokens):
            return
        ours = request.inputs(min(single.tokens, request.tokens) if single else request.tokens)
        if request.lacks_media and voucher.inputs:
            ours = ours._replace(media=voucher.inputs.media)
        # An answer describes only its first prompt.
        theirs = voucher.inputs if first and voucher.inputs else ours
        if differing := " and ".join(ours.differences(theirs)):
            self._logger.warning(
                "The offered cache is not this prompt's: they differ in %s", differing
            )
        if single:
            load = _Load(voucher, [Part(0, single.tokens, tuple(self._groups), early=False)])
            orders.claims[request.id] = voucher.workers, single.ticket
        else:
            load = _Load(voucher, voucher.paging.parts(request.tokens, self._groups), workers)
            stream = Stream.of(voucher.family, request.member, theirs, len(load.parts))
            orders.claims[request.id] = voucher.workers, stream
        # A cache of no use is claimed too, since giving the claim up frees its pages.
        if differing or load.parts[-1].end > request.tokens:
            load.parts = []
        self._loads[request.id] = load

    def refuse(self, request_id: str, params: dict[str, Any], orders: Orders) -> None:
        """Frees the prefill server's pages for an HTTP request that this server has refused."""
        if not (voucher := self.voucher(params)):
            return
        if voucher.single:
            orders.claims[request_id] = voucher.workers, voucher.single.ticket
            orders.drops.append(request_id)
        orders.refusals.append((voucher.workers, refusal_ticket(voucher.family)))

    def loadable_tokens(self, request_id: str) -> int | None:
        """`None` until prefill has begun, so that no page is taken while it queues the request."""
        load = self._loads.get(request_id)
        if not (load and load.pending and load.parts):
            return 0
        return None if load.searching else load.parts[-1].end

    def load(self, request_id: str, table: BlockTable, missing: int, orders: Orders) -> None:
        """The request has its blocks, of which the last `missing` tokens are to be loaded."""
        load = self._loads.get(request_id)
        if not load or not load.pending:
            return
        load.pending, load.tokens = False, missing
        if not missing:
            orders.drops.append(request_id)
            return
        self._under_way[request_id] = load
        cached = load.parts[-1].end - missing
        orders.loads[request_id] = {
            index: blocks_of(
                replace(part, start=max(part.start, cached)),
                table,
                self._groups,
                load.voucher.paging,
            )
            for index, part in enumerate(load.parts)
            if part.end > cached
        }

    def note_reports(self, reports: Reports) -> None:
        for request_id, found in reports.found:
            if load := self._loads.get(request_id):
                load.searching -= 1
                load.parts = load.parts if found else []
        for request_id, outcome in reports.loads:
            if load := self._under_way.get(request_id):
                load.outcomes.append(outcome)

    def note_end(self, request_id: str) -> None:
        """Every worker has ended the load."""
        if (load := self._under_way.pop(request_id, None)) and load.outcomes:
            peer, streamed = str(load.voucher.workers[0][0]), load.voucher.single is None
            load.row = row_of(request_id, load.tokens, load.outcomes, self._codec, peer, streamed)
            self._timings.append(load.row)

    def finish(self, request_id: str, orders: Orders) -> dict[str, Any] | None:
        """The load's row of timings, if it has one."""
        orders.drops.append(request_id)
        return self._loads.pop(request_id).row

    def close(self) -> None:
        self._timings.close()
