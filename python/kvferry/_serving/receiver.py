"""A worker's claims and loads. No call waits for a peer or a GPU, except briefly in an idle step."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from logging import Logger

from .. import Claim, CompletionQueue, Pages, Receipt, Transfer, TransferError, gather
from .blocks import Blocks
from .links import Links, Sources
from .messages import Event, Failure, Orders, Reports, Timing
from .settings import Settings
from .streams import ANNOUNCED, COMPUTED, STARTED, WANTED, Stream

# An idle step waits this long for a load, where the framework would sleep after it.
IDLE_WAIT_S = 0.001
# And this long for one that only needs this host's CPUs to copy it, which ends in that time for
# some tens of megabytes.
IDLE_COPY_WAIT_S = 0.005
# A request may stay in the prefill server's queue for any time; if it leaves, we hear of that.
FOR_EVER = float("inf")
_FAILURES = (TransferError, ValueError)


@dataclass
class _Pull:
    transfer: Transfer
    began: float


@dataclass
class _Incoming:
    sources: Sources
    stream: Stream | None
    # On the single offer, or on the stream's `WANTED`.
    claims: "Future[list[Claim]]"
    asked: float = 0
    pulls: "Future[list[_Pull]] | None" = None
    computed: _Pull | None = None
    landed: list[tuple[float, Receipt]] = field(default_factory=list)
    error: Exception | None = None
    dropped: bool = False

    def idle_wait_s(self) -> float:
        is_copy = not self.stream and self.sources.transport() in ("shm", "cma")
        return IDLE_COPY_WAIT_S if is_copy else IDLE_WAIT_S


class Receiver:
    def __init__(
        self,
        links: Links,
        pages: Callable[[Blocks], list[Pages]],
        settings: Settings,
        logger: Logger,
    ) -> None:
        self._links, self._pages, self._settings, self._logger = links, pages, settings, logger
        self._codec = settings.make_codec()
        self._claimed: dict[str, _Incoming] = {}
        self._searches: dict[str, Future[list[Transfer]]] = {}
        self._loading: dict[str, _Incoming] = {}
        # It keeps signals alive whose outcome nobody needs.
        self._signals = CompletionQueue()
        self._reports = Reports()
        self._idle = True

    def carry_out(self, orders: Orders, pages_free: Event | None) -> None:
        """`pages_free` is the end of the earlier work that may still write the loads' pages."""
        self._idle = orders.idle
        for request_id, (workers, wanted) in orders.claims.items():
            self._claim(request_id, self._links.sources(workers), wanted)
        for request_id, parts in orders.loads.items():
            self._load(request_id, parts, pages_free)
        for request_id in orders.drops:
            self._searches.pop(request_id, None)
            if incoming := self._claimed.pop(request_id, None):
                self._signal_with(incoming.claims)
            elif incoming := self._loading.get(request_id):
                incoming.dropped = True
        for workers, ticket in orders.refusals:
            sources = self._links.sources(workers)
            self._signal_with(self._start_claiming(sources, ticket))

    def _start_claiming(self, sources: Sources, ticket: str) -> "Future[list[Claim]]":
        return self._links.run(lambda: sources.claim(ticket), not sources.are_settled())

    def _claim(self, request_id: str, sources: Sources, wanted: str | Stream) -> None:
        stream = wanted if isinstance(wanted, Stream) else None
        ticket = wanted if isinstance(wanted, str) else wanted.ticket(WANTED)
        self._claimed[request_id] = _Incoming(
            sources, stream, self._start_claiming(sources, ticket)
        )
        if stream:
            waits = (ANNOUNCED, self._settings.announce_s), (STARTED, FOR_EVER)

            def search() -> list[Transfer]:
                return [gather(sources.claim(stream.ticket(it)), [], timeout=s) for it, s in waits]

            self._searches[request_id] = self._links.run(search, not sources.are_settled())

    def _signal_with(self, claims: "Future[list[Claim]]") -> None:
        """Ends the claims by pulling nothing, which reaches an offer that is yet to be made too."""

        def pull_nothing(claims: "Future[list[Claim]]") -> None:
            if not claims.cancelled():
                with contextlib.suppress(*_FAILURES):
                    self._signals.watch(
                        gather(claims.result(), [], timeout=self._settings.timeout_s)
                    )

        claims.add_done_callback(pull_nothing)

    def _load(self, request_id: str, parts: dict[int, Blocks], pages_free: Event | None) -> None:
        incoming = self._loading[request_id] = self._claimed.pop(request_id)
        incoming.asked = time.time()
        settings, sources, stream = self._settings, incoming.sources, incoming.stream
        prompt_tokens = max((blocks.tokens for blocks in parts.values()), default=0)

        def pull(part: int, claims: list[Claim]) -> _Pull:
            pages, began = self._pages(parts[part]), time.time()
            transfer = gather(
                claims,
                pages,
                codec=self._codec,
                checksum=sources.need_checksum()
                if settings.checksum is None
                else settings.checksum,
                timeout=settings.timeout_s,
                prompt_tokens=prompt_tokens,
            )
            return _Pull(transfer, began)

        def pull_all() -> list[_Pull]:
            claims = incoming.claims.result()
            if incoming.dropped:
                return []
            if pages_free:
                pages_free.synchronize()
            if not stream:
                return [pull(0, claims)]
            pulls = [pull(part, sources.claim(stream.ticket(part))) for part in parts]
            computed = gather(
                sources.claim(stream.ticket(COMPUTED)), [], timeout=settings.timeout_s
            )
            incoming.computed = _Pull(computed, time.time())
            return pulls

        would_wait = not incoming.claims.done() or (
            pages_free is not None and not pages_free.query()
        )
        incoming.pulls = self._links.run(pull_all, would_wait)

    def poll(self) -> dict[str, bool]:
        """The loads to whose pages nothing can write any more, each once, and if it succeeded."""
        self._signals.wait(0)
        for request_id, search in list(self._searches.items()):
            if (found := self._outcome_of(request_id, search)) is not None:
                del self._searches[request_id]
                self._reports.found.append((request_id, found))
        ended, may_wait = {}, self._idle
        for request_id, incoming in list(self._loading.items()):
            if self._has_ended(incoming, may_wait):
                del self._loading[request_id]
                ended[request_id] = self._conclude(request_id, incoming)
            may_wait = False
        return ended

    def _outcome_of(self, request_id: str, search: "Future[list[Transfer]]") -> bool | None:
        try:
            return (search.done() and all(it.wait(0) for it in search.result())) or None
        except _FAILURES as error:
            self._logger.warning(
                "The prefill server is not sending %r, so it is computed here: %s",
                request_id,
                error,
            )
            return False

    def _has_ended(self, incoming: _Incoming, may_wait: bool) -> bool:
        assert incoming.pulls
        if not incoming.pulls.done():
            # It looks at `dropped` once its links are made, and then pulls nothing.
            return incoming.dropped and not incoming.claims.done()
        if failure := incoming.pulls.exception():
            incoming.error = failure if isinstance(failure, Exception) else None
            return True
        pulls = incoming.pulls.result()
        patience = incoming.idle_wait_s() if may_wait and pulls else 0
        while pulls:
            if incoming.dropped or incoming.error:
                for pull in pulls:
                    pull.transfer.cancel()
            try:
                if not (receipt := pulls[0].transfer.wait(patience)):
                    return False
                incoming.landed.append((pulls[0].began, receipt))
            except _FAILURES as error:
                incoming.error = incoming.error or error
            del pulls[0]
        return True

    def _conclude(self, request_id: str, incoming: _Incoming) -> bool:
        """True if the load succeeded."""
        known = time.time()
        if incoming.stream or not incoming.landed:
            self._signal_with(incoming.claims)
        if incoming.dropped:
            return incoming.error is None
        if incoming.error:
            self._logger.error("Cannot load the cache of %r: %s", request_id, incoming.error)
            outcome: Timing | Failure = Failure(incoming.asked, known, str(incoming.error))
        else:
            outcome = _timing(incoming, known)
        self._reports.loads.append((request_id, outcome))
        return incoming.error is None

    def take_reports(self) -> Reports:
        reports, self._reports = self._reports, Reports()
        return reports


def _timing(incoming: _Incoming, known: float) -> Timing:
    began, first = min(incoming.landed, key=lambda it: (it[1].bytes == 0, it[0] + it[1].queue_s))
    landed = max(at + receipt.queue_s + receipt.wire_s for at, receipt in incoming.landed)
    computed = incoming.asked
    if signal := incoming.computed:
        with contextlib.suppress(*_FAILURES):
            receipt = signal.transfer.wait(0)
            computed = min(known, signal.began + receipt.completion_s) if receipt else known
    return Timing(
        asked=incoming.asked,
        started=began + first.queue_s,
        landed=min(landed, known),
        known=known,
        computed=computed,
        sent=first.send_started_unix,
        bytes=sum(receipt.bytes for _, receipt in incoming.landed),
        wire_bytes=sum(receipt.wire_bytes for _, receipt in incoming.landed),
        transport=incoming.sources.transport(),
    )
