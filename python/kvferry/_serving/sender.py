"""A worker's offers. No call waits for a peer or a GPU."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from logging import Logger
from typing import Any

from .. import CompletionQueue, Engine, Offer, Pages, TransferError
from .blocks import Blocks
from .messages import Event, OfferOrder, Orders
from .streams import ANNOUNCED, COMPUTED, STARTED, WANTED, Stream

ALL_LAYERS = 2**32 - 1
# More steps than a framework has in flight at once.
REMEMBERED_STEPS = 16


@dataclass
class _Outgoing:
    stream: Stream | None
    # The offers that are not released yet. Parts have numbers, and signals have names.
    offers: dict[int | str, Offer] = field(default_factory=dict)
    made: set[int | str] = field(default_factory=set)
    # The offers whose pages are all final.
    ready: set[int | str] = field(default_factory=set)
    # The framework has ended the request, and waits to hear that its pages are free.
    ended: bool = False
    reported: bool = False
    # Nothing more of it will be offered.
    closed: bool = False

    def has_pages(self) -> bool:
        return any(isinstance(name, int) for name in self.offers)


class Sender:
    def __init__(
        self,
        engine: Engine,
        pages: Callable[[Blocks], list[Pages]],
        lease_s: float,
        threads: Executor,
        logger: Logger,
        hears_of_preemptions_late: bool,
    ) -> None:
        self._hears_late = hears_of_preemptions_late
        self._engine, self._pages, self._threads, self._logger = engine, pages, threads, logger
        self._requests: dict[str, _Outgoing] = {}
        self._refusals: dict[str, Offer] = {}
        self._released = CompletionQueue()
        self._free: set[str] = set()
        self._renewal_s, self._renewed = lease_s / 4, time.monotonic()
        self._step = 0
        self._step_ends: dict[int, Event] = {}
        # What this step is computing: parts, and the streams that it completes.
        self._growing: list[tuple[_Outgoing, int]] = []
        self._completing: list[str] = []
        self.expired = 0

    def withdraw_preempted(self, orders: Orders) -> None:
        """Call this before anything may write to the pages of preempted requests.

        Where a framework clears them first, a part that has left may have been read after that. So
        the stream is closed, and its load fails for want of the part that leaves last.
        """
        for request_id in orders.preempted:
            outgoing = self._requests.get(request_id)
            offers = outgoing.offers.items() if outgoing else ()
            parts = [offer for name, offer in offers if isinstance(name, int)]
            spoilt = self._hears_late and outgoing and 0 in outgoing.made
            if outgoing and (spoilt or not all(offer.wait(0) for offer in parts)):
                self._close(outgoing)
                for offer in parts:
                    offer.wait()  # A withdrawal needs no peer, and takes a slice's time.

    def carry_out(self, orders: Orders) -> None:
        self._step = orders.step
        for request_id, stream in orders.streams.items():
            self._requests[request_id] = _Outgoing(stream)
            self._signal(request_id, ANNOUNCED)
            self._signal(request_id, WANTED)
            if stream.refusal not in self._refusals and (
                offer := self._try_offer(stream.refusal, [])
            ):
                self._refusals[stream.refusal] = offer
                self._released.watch(offer, (None, stream.refusal))
        self.withdraw_preempted(orders)
        for request_id in orders.started:
            self._signal(request_id, STARTED)
        for order in orders.offers:
            self._offer(order)
        self._completing += orders.computed
        for request_id, well in orders.ended.items():
            outgoing = self._requests[request_id]
            outgoing.ended = True
            if not well:
                self._close(outgoing)
            self._retire_if_free(request_id)

    def _try_offer(self, ticket: str, pages: list[Pages], ready: bool = True) -> Offer | None:
        try:
            return self._engine.offer(pages, ticket=ticket, layer_by_layer=not ready)
        except (TransferError, ValueError) as error:
            self._logger.error("Cannot make an offer: %s", error)
            return None

    def _deny(self, ticket: str) -> None:
        """An offer that is withdrawn at once fails the claims on its ticket, waiting or later."""
        if offer := self._try_offer(ticket, [], ready=False):
            offer.withdraw()

    def _keep(self, request_id: str, name: int | str, offer: Offer, ready: bool) -> None:
        outgoing = self._requests[request_id]
        outgoing.offers[name] = offer
        outgoing.made.add(name)
        if ready:
            outgoing.ready.add(name)
        self._released.watch(offer, (request_id, name))

    def _signal(self, request_id: str, name: str) -> None:
        outgoing = self._requests.get(request_id)
        if not (outgoing and outgoing.stream) or outgoing.closed:
            return
        if offer := self._try_offer(outgoing.stream.ticket(name), []):
            self._keep(request_id, name, offer, ready=True)

    def _offer(self, order: OfferOrder) -> None:
        outgoing = self._requests.setdefault(order.request, _Outgoing(None))
        if outgoing.closed:
            return
        if isinstance(order.name, int):
            assert outgoing.stream
            part, ticket = order.name, outgoing.stream.ticket(order.name)
        else:
            part, ticket = 0, order.name
        # Only the step that wrote the pages is waited for, and not those that were queued since.
        written = self._step_ends.get(order.step)
        growing = order.step == self._step and isinstance(order.name, int)
        ready = not growing and (written is None or written.query())
        if not (offer := self._try_offer(ticket, self._pages(order.blocks), ready)):
            if not outgoing.stream:
                self._deny(ticket)
            return self._close(outgoing)
        self._keep(order.request, part, offer, ready)
        if growing:
            self._growing.append((outgoing, part))
        elif not ready:
            self._mark_after(written, [(outgoing, part)])

    def layer_written(self, layer: int, gpu_stream: Any) -> None:
        """This step's pages are final up to this layer, once the stream's work so far has ended."""
        for outgoing, part in self._growing:
            if offer := outgoing.offers.get(part):
                offer.mark_ready(layer, stream=gpu_stream)

    def end_step(self, written: Event | None) -> None:
        """All of this step's work has been done, or queued before `written`."""
        if written:
            self._step_ends[self._step] = written
            if len(self._step_ends) > REMEMBERED_STEPS:
                del self._step_ends[next(iter(self._step_ends))]
        growing, self._growing = self._growing, []
        if growing:
            self._mark_after(written, growing)
        while self._completing:
            self._signal(self._completing.pop(), COMPUTED)

    def _mark_after(self, written: Event | None, parts: list[tuple[_Outgoing, int]]) -> None:
        def mark() -> None:
            if written:
                written.synchronize()
            for outgoing, part in parts:
                if offer := outgoing.offers.get(part):
                    offer.mark_ready(ALL_LAYERS)
                outgoing.ready.add(part)

        if written:
            self._threads.submit(mark)
        else:
            mark()

    def _close(self, outgoing: _Outgoing) -> None:
        """Withdraws what is on offer, and fails the claims on what will now never be."""
        if outgoing.closed:
            return
        outgoing.closed = True
        for offer in outgoing.offers.values():
            offer.withdraw()
        if stream := outgoing.stream:
            for name in {STARTED, *range(stream.parts)} - outgoing.made:
                self._deny(stream.ticket(name))

    def _retire_if_free(self, request_id: str) -> None:
        """Signals hold no pages, so they stay until the decode server has no more use for them."""
        outgoing = self._requests[request_id]
        if not outgoing.ended or outgoing.has_pages():
            return
        if not outgoing.reported:
            outgoing.reported = True
            self._free.add(request_id)
            refusal = outgoing.stream and outgoing.stream.refusal
            if (
                refusal
                and not self._family(refusal)
                and (offer := self._refusals.pop(refusal, None))
            ):
                offer.withdraw()
        if not outgoing.offers:
            del self._requests[request_id]

    def _family(self, refusal: str) -> list[_Outgoing]:
        members = (
            it for it in self._requests.values() if it.stream and it.stream.refusal == refusal
        )
        return [member for member in members if not member.reported]

    def poll(self) -> set[str]:
        """The ended requests whose pages have become free. Each is named once."""
        for completion in self._released.wait(0):
            (request_id, name), why = completion.key, completion.result()
            if request_id is None:
                for member in self._family(name) if why == "delivered" else ():
                    self._close(member)
            else:
                outgoing = self._requests[request_id]
                del outgoing.offers[name]
                if name == WANTED or not outgoing.stream:
                    self.expired += why == "expired" and not outgoing.reported
                    self._close(outgoing)
                self._retire_if_free(request_id)
        if time.monotonic() > self._renewed + self._renewal_s:
            self._renew()
        free, self._free = self._free, set()
        return free

    def _renew(self) -> None:
        """A stream has one lease, that of `WANTED`, and it runs only once prefill has ended."""
        self._renewed = time.monotonic()
        for offer in self._refusals.values():
            offer.mark_ready(ALL_LAYERS)
        for outgoing in self._requests.values():
            for name, offer in outgoing.offers.items() if outgoing.stream else ():
                if name in outgoing.ready and not (name == WANTED and outgoing.ended):
                    offer.mark_ready(ALL_LAYERS)
