"""The prefill side's books: which offers to make, and when."""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .blocks import BlockTable, Group, blocks_of
from .messages import OfferOrder, Orders
from .requests import Request
from .settings import Settings
from .streams import LONG_PART_TOKENS, PART_TOKENS, Inputs, Member, Paging, Part, Stream, family_key
from .vouchers import SingleOffer, Voucher
from .workers import Workers

REMEMBERED_FAMILIES = 4096


@dataclass
class _Sending:
    request: Request
    inputs: Inputs
    family: str
    stream: Stream | None
    parts: list[Part]
    offered: int = 0
    # The last step that computed some of it.
    step: int | None = None
    computed: bool = False


@dataclass
class _Family:
    key: str
    members: set[Member] = field(default_factory=set)


class SendingLedger:
    def __init__(
        self,
        settings: Settings,
        groups: Mapping[int, Group],
        block_tokens: tuple[int, ...],
        on_gpu: bool = False,
    ) -> None:
        self._settings, self._groups = settings, groups
        early = [index for index, group in groups.items() if group.append_only and settings.stream]
        part_tokens = LONG_PART_TOKENS if settings.transforms_in_torch(on_gpu) else PART_TOKENS
        self._paging = Paging(block_tokens, tuple(early), part_tokens)
        self._requests: dict[str, _Sending] = {}
        self._families: OrderedDict[str, _Family] = OrderedDict()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def admit(self, request: Request, orders: Orders) -> None:
        """An answer has room for one ticket, so all but a lone first prompt need a stream."""
        family, stream = self._key_for(request), None
        parts = self._paging.parts(request.tokens, self._groups)
        inputs = request.inputs(request.tokens)
        if self._settings.stream or request.sampled or request.member != Member():
            stream = Stream.of(family, request.member, inputs, len(parts))
            orders.streams[request.id] = stream
        self._requests[request.id] = _Sending(request, inputs, family, stream, parts)

    def _key_for(self, request: Request) -> str:
        """A client may use one id twice. The second use gets a key that only its answer tells."""
        family = self._families.get(request.family)
        if family is None or request.member in family.members:
            derived = self._settings.stream and family is None
            key = (
                family_key(request.family, self._settings.secret)
                if derived
                else secrets.token_hex(16)
            )
            family = self._families[request.family] = _Family(key)
            if len(self._families) > REMEMBERED_FAMILIES:
                self._families.popitem(last=False)
        family.members.add(request.member)
        return family.key

    def schedule(
        self, request_id: str, end: int, table: Callable[[], BlockTable], orders: Orders
    ) -> None:
        """This step computes the request's tokens up to `end`."""
        sending = self._requests[request_id]
        if sending.stream and sending.step is None:
            orders.started.append(request_id)
        sending.step = orders.step
        due = [part for part in sending.parts[sending.offered :] if part.early and part.end <= end]
        if due:
            self._offer(sending, len(due), table(), orders)
        if sending.stream and end >= sending.request.tokens and not sending.computed:
            sending.computed = True
            orders.computed.append(request_id)

    def _offer(
        self,
        sending: _Sending,
        count: int,
        table: BlockTable,
        orders: Orders,
        ticket: str | None = None,
    ) -> None:
        for index in range(sending.offered, sending.offered + count):
            blocks = blocks_of(sending.parts[index], table, self._groups)
            name = ticket or index
            orders.offers.append(OfferOrder(sending.request.id, name, blocks, sending.step or 0))
        sending.offered += count

    def finish(
        self, request_id: str, table: BlockTable | None, workers: Workers, orders: Orders
    ) -> tuple[bool, Voucher | None]:
        """Whether the pages must be kept until the workers say, and what to answer.

        `table` is `None` if the request has no cache to hand over.
        """
        sending = self._requests.pop(request_id)
        request, stream = sending.request, sending.stream
        if stream or table is not None:
            orders.ended[request_id] = table is not None
        if table is None:
            return stream is not None, None
        ticket = None if stream else secrets.token_hex(16)
        self._offer(sending, len(sending.parts) - sending.offered, table, orders, ticket)
        single = None
        if not self._settings.stream:
            ticket = stream.ticket(0) if stream else ticket
            assert ticket
            single = SingleOffer(ticket, request.tokens)
        return True, Voucher(
            workers, single, sending.family, self._paging, sending.inputs, request.sampled
        )
