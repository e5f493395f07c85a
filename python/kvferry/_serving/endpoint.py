"""One worker's engine, with the threads and the GPU stream that its sender and receiver use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from logging import Logger
from typing import Any, Protocol

from .. import Layout, Pages
from .blocks import Blocks
from .holdings import Holdings
from .links import Links
from .mailbox import Mailbox
from .messages import Reports
from .metrics import Observation, observations
from .receiver import Receiver
from .sender import Sender
from .settings import Settings
from .workers import Address, Place

# Connecting to a dead host takes seconds, and must not hold up the others.
CONNECTING_THREADS = 8


class CacheMap(Protocol):
    """A framework's cache tensors, as the engine sees them."""

    pools: list[Any]
    # torch's.
    device: Any

    def layout(self, model: str) -> Layout: ...
    def pages(self, blocks: Blocks) -> list[Pages]: ...


class Endpoint:
    def __init__(
        self,
        cache: CacheMap,
        identity: str,
        place: Place,
        listen: Address,
        settings: Settings,
        logger: Logger,
        only_sends: bool = False,
    ) -> None:
        layout, codec, self._device = cache.layout(identity), settings.make_codec(), cache.device
        layout.check_codec(codec)
        self.engine = engine = settings.start_engine(layout, cache.pools, str(listen))
        self.address = Address(listen.host, int(engine.address.rpartition(":")[2]), engine.id)
        logger.info("kvferry listens on %s", self.address)
        if only_sends and codec.name != "raw":
            logger.info("kvferry's codec is the decode server's to choose, whatever is set here")
        elif not codec.exact:
            logger.warning("kvferry's %s codec is lossy: it changes outputs", codec.name)

        self._connecting = ThreadPoolExecutor(
            CONNECTING_THREADS, "kvferry-connect", self._use_device
        )
        self._marking = ThreadPoolExecutor(1, "kvferry-mark", self._use_device)
        self.links = Links(engine, place, self._connecting, logger)
        self.mailbox = Mailbox(engine, settings.announce_s)
        self.holdings = Holdings(engine, self.mailbox, speaks_for_server=place.rank == 0)
        self.sender = Sender(engine, cache.pages, self._marking, logger)
        self.receiver = Receiver(self.links, self.holdings, cache.pages, settings, logger)

    def _use_device(self) -> None:
        """A new thread would otherwise open a context on the first GPU, which takes memory there."""
        import torch

        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def gpu_stream(self) -> Any:
        import torch

        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

    def event(self) -> Any:
        """Waiting for a blocking event sleeps, where waiting for any other spins."""
        import torch

        stream = self.gpu_stream()
        return stream.record_event(torch.cuda.Event(blocking=True)) if stream else None

    def observations(self, reports: Reports) -> Iterator[Observation]:
        """What the metrics have gained, given the receiver's latest reports."""
        if expired := self.sender.take_expired():
            yield "expired_offers", expired
        yield from observations(reports)

    def close(self) -> None:
        for threads in self._connecting, self._marking:
            threads.shutdown(wait=False, cancel_futures=True)
        self.engine.close()
