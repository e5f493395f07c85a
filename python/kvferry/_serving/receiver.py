"""A worker's claims and loads. No call waits for a peer or a GPU, except briefly in an idle step."""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from logging import Logger

from .. import (
    Claim,
    Codec,
    Completion,
    CompletionQueue,
    Pages,
    Transfer,
    TransferError,
    gather,
)
from .blocks import Blocks
from .holdings import Holdings, tell
from .links import Links, Sources
from .messages import Event, Failure, NewClaim, Reports, StepMetadata, Timing
from .outcomes import Fault, reason_for
from .settings import Settings
from .tickets import prefix_ticket

# An idle step waits this long for a load, where the framework would sleep after it.
IDLE_WAIT_S = 0.001
# And this long for one that only needs to be copied within this host, which ends in that time for
# some tens of megabytes.
IDLE_COPY_WAIT_S = 0.005
_FAILURES = (TransferError, ValueError)


@dataclass
class _Pull:
    transfer: Transfer
    began: float
    codec: str


@dataclass
class _Incoming:
    sources: Sources
    early: bool
    claims: "Future[list[Claim]]" = field(init=False)
    # When they were made, and the latest news of each.
    claimed_at: float = math.inf
    news: dict[int, Completion] = field(default_factory=dict)
    asked: float = 0
    pull: "Future[_Pull | None]" = field(init=False)
    declined: bool = False


class Receiver:
    def __init__(
        self,
        links: Links,
        holdings: Holdings,
        pages: Callable[[Blocks], list[Pages]],
        settings: Settings,
        logger: Logger,
    ) -> None:
        self._links, self._pages, self._settings, self._logger = links, pages, settings, logger
        self._holdings = holdings
        self._codec, self._said_exact = settings.make_codec(), False
        self._claimed: dict[str, _Incoming] = {}
        # Those of them on which prefill has yet to start.
        self._waiting: dict[str, _Incoming] = {}
        self._loading: dict[str, _Incoming] = {}
        self._news = CompletionQueue()
        self._reports = Reports()

    def apply(self, metadata: StepMetadata, pages_free: Event | None) -> None:
        """`pages_free` is the end of the earlier work that may still write the loads' pages."""
        for request_id, claim in metadata.claims.items():
            self._claim(request_id, self._links.sources(claim.workers), claim)
        for request_id, blocks in metadata.loads.items():
            self._load(request_id, blocks, pages_free)
        for request_id, wanted in metadata.returns.items():
            sources, ticket = self._holdings.holders(request_id)
            self._claim(request_id, sources, NewClaim((), prefix_ticket(ticket), early=False))
            self._load(request_id, wanted.blocks, pages_free, wanted.timeout_s)
        for request_id in metadata.declined:
            self._waiting.pop(request_id, None)
            if incoming := self._claimed.pop(request_id, None):
                incoming.claims.add_done_callback(_decline)
            elif incoming := self._loading.get(request_id):
                incoming.declined = True

    def _claim(self, request_id: str, sources: Sources, wanted: NewClaim) -> None:
        incoming = self._claimed[request_id] = _Incoming(sources, wanted.early)

        def claim() -> list[Claim]:
            claims = sources.claim(wanted.ticket, wanted.early)
            for index, each in enumerate(claims if wanted.early else ()):
                self._news.watch(each, (request_id, index))
            if wanted.holding:
                tell(sources, wanted.ticket, wanted.holding)
            incoming.claimed_at = time.monotonic()
            return claims

        incoming.claims = self._links.run(claim, not sources.are_settled())
        if wanted.early:
            self._waiting[request_id] = incoming

    def _load(
        self,
        request_id: str,
        blocks: Blocks,
        pages_free: Event | None,
        return_s: float | None = None,
    ) -> None:
        """A prefix that returns to prefill moves exactly, and within `return_s`."""
        incoming = self._loading[request_id] = self._claimed.pop(request_id)
        incoming.asked = time.time()
        checksum, sources = self._settings.checksum, incoming.sources

        def pull() -> _Pull | None:
            claims = incoming.claims.result()
            if incoming.declined:
                return None
            if pages_free:
                pages_free.synchronize()
            codec = Codec("raw") if return_s and not self._codec.exact else self._codec_for(sources)
            pages, began = self._pages(blocks), time.time()
            transfer = gather(
                claims,
                pages,
                codec=codec,
                checksum=sources.need_checksum() if checksum is None else checksum,
                timeout=return_s,
                stall_timeout=self._settings.timeout_s,
                prompt_tokens=blocks.tokens,
            )
            return _Pull(transfer, began, codec.name)

        is_busy = pages_free is not None and not pages_free.query()
        incoming.pull = self._links.run(pull, is_busy or not incoming.claims.done())

    def _codec_for(self, sources: Sources) -> Codec:
        if self._codec.name == "raw" or not sources.share_memory():
            return self._codec
        if not self._said_exact:
            self._said_exact = True
            self._logger.info(
                "kvferry moves pages within this host exactly, which is faster than the %s codec; "
                "set same_host to false to use that here too",
                self._codec.name,
            )
        return Codec("raw")

    def cancel(self, request_id: str) -> None:
        """Forgets a load, and returns once nothing can write to its pages."""
        if incoming := self._loading.pop(request_id, None):
            incoming.declined = True
            with contextlib.suppress(*_FAILURES):
                if pull := incoming.pull.result():
                    pull.transfer.cancel()
                    pull.transfer.wait()
            incoming.claims.add_done_callback(_decline)

    def poll(self, idle: bool) -> dict[str, bool]:
        """The loads to whose pages nothing can write any more, each once, and if it succeeded.

        It waits briefly for one if the worker is `idle`.
        """
        for completion in self._news.wait(0):
            request_id, index = completion.key
            if incoming := self._waiting.get(request_id):
                incoming.news[index] = completion
        for request_id, incoming in list(self._waiting.items()):
            try:
                if not self._has_started(incoming):
                    continue
                self._reports.started.append((request_id, None))
            except _FAILURES as error:
                text = "The prefill server is not sending %r, so it is computed here: %s"
                self._logger.warning(text, request_id, error)
                self._reports.started.append((request_id, reason_for(error)))
            del self._waiting[request_id]
        ended = {}
        for index, (request_id, incoming) in enumerate(list(self._loading.items())):
            succeeded = self._has_succeeded(request_id, incoming, idle and index == 0)
            if succeeded is not None:
                del self._loading[request_id]
                incoming.claims.add_done_callback(_decline)
                ended[request_id] = succeeded
        return ended

    def _has_started(self, incoming: _Incoming) -> bool:
        """Raises if it never will. A request may stay in prefill's queue for any time."""
        if not incoming.claims.done():
            return False
        unheard = len(incoming.claims.result()) - len(incoming.news)
        for news in incoming.news.values():
            news.result()
        if unheard and time.monotonic() > incoming.claimed_at + self._settings.announce_s:
            raise Fault("not_announced", "it has not received the request within announce_s")
        states = (news.state for news in incoming.news.values())
        return not unheard and all(it and (it.tokens or it.finished) for it in states)

    def _has_succeeded(self, request_id: str, incoming: _Incoming, may_wait: bool) -> bool | None:
        """`None` while something may write to its pages."""
        if not incoming.pull.done():
            # It looks at `declined` once its links are made, and then pulls nothing.
            return (incoming.declined and not incoming.claims.done()) or None
        try:
            if not (pull := incoming.pull.result()):
                return True
            if incoming.declined:
                pull.transfer.cancel()
            is_copy = not incoming.early and incoming.sources.share_memory()
            patience = IDLE_COPY_WAIT_S if is_copy else IDLE_WAIT_S
            if not (receipt := pull.transfer.wait(patience if may_wait else 0)):
                return None
        except _FAILURES as error:
            if not incoming.declined:
                self._logger.error("Cannot load the cache of %r: %s", request_id, error)
                failure = Failure(incoming.asked, time.time(), str(error), reason_for(error))
                self._reports.loads.append((request_id, failure))
            return False
        known, started = time.time(), pull.began + receipt.queue_s
        computed = pull.began + receipt.streaming_s if receipt.streaming_s else incoming.asked
        timing = Timing(
            asked=incoming.asked,
            started=started,
            landed=min(started + receipt.wire_s, known),
            known=known,
            computed=min(computed, known),
            sent=receipt.send_started_unix,
            bytes=receipt.bytes,
            wire_bytes=receipt.wire_bytes,
            transport=incoming.sources.transport(),
            codec=pull.codec,
        )
        self._reports.loads += [(request_id, timing)] * (not incoming.declined)
        return True

    def take_reports(self) -> Reports:
        reports, self._reports = self._reports, Reports()
        return reports


def _decline(claims: "Future[list[Claim]]") -> None:
    """Those that have been pulled are past that."""
    for claim in () if claims.cancelled() or claims.exception() else claims.result():
        claim.decline()
