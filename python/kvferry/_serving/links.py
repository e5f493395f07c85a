"""A worker's links to the workers of prefill servers."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from logging import Logger
from typing import TypeVar

from .. import Claim, Engine, Peer, PeerLost, TransferError
from .workers import Address, Place, Workers

T = TypeVar("T")


class Sources:
    """The peers that one worker reads a request from. They may still be connecting."""

    def __init__(self, links: list[tuple["Future[Peer]", int]]) -> None:
        self._links = links

    @classmethod
    def of(cls, peers: Iterable[tuple[Peer, int]]) -> "Sources":
        """Peers that are connected already, each with its number of readers."""
        links: list[tuple[Future[Peer], int]] = []
        for peer, readers in peers:
            links.append((Future(), readers))
            links[-1][0].set_result(peer)
        return cls(links)

    def are_settled(self) -> bool:
        return all(link.done() for link, _ in self._links)

    def peers(self) -> list[tuple[Peer, int]]:
        """Each with its number of readers. Waits for the links, and raises if one failed."""
        return [(link.result(), readers) for link, readers in self._links]

    def claim(self, ticket: str, early: bool) -> list[Claim]:
        """Waits for the links. If one fails, the other peers are told not to wait for this reader."""
        claims, failure = [], None
        for link, readers in self._links:
            try:
                claims.append(link.result().claim(ticket, readers=readers, wait_for_offer=early))
            except TransferError as error:
                failure = error
        if failure:
            for claim in claims:
                claim.decline()
            raise failure
        return claims

    def share_memory(self) -> bool:
        """Whether a peer's pages are copied straight from its memory, on this host."""
        return any(link.result().transport in ("shm", "cma", "cuda-ipc") for link, _ in self._links)

    def need_checksum(self) -> bool:
        return any(link.result().needs_checksum for link, _ in self._links)

    def transport(self) -> str:
        return self._links[0][0].result().transport


class Links:
    def __init__(self, engine: Engine, place: Place, threads: Executor, logger: Logger) -> None:
        self._engine, self._place, self._threads, self._logger = engine, place, threads, logger
        self._peers: dict[Address, Future[Peer]] = {}

    def sources(self, workers: Workers) -> Sources:
        found = self._place.sources(workers)
        return Sources([(self._link(address), readers) for address, readers in found])

    def are_up(self, workers: Workers) -> bool:
        """Whether the links to them have been made or are being made, and none has ended."""
        links = (self._peers.get(address) for address, _ in self._place.sources(workers))
        return all(link and not _is_dead(link) for link in links)

    def run(self, work: Callable[[], T], would_wait: bool) -> "Future[T]":
        """Does the work now, or on a thread. What it waits for was queued first, so that ends."""
        if would_wait:
            return self._threads.submit(work)
        done: Future[T] = Future()
        try:
            done.set_result(work())
        except (TransferError, ValueError) as error:
            done.set_exception(error)
        return done

    def _link(self, address: Address) -> "Future[Peer]":
        if address not in self._peers or _is_dead(self._peers[address]):
            self._peers = {known: link for known, link in self._peers.items() if not _is_dead(link)}
            self._peers[address] = self._threads.submit(self._connect, address)
        return self._peers[address]

    def _connect(self, address: Address) -> Peer:
        peer = self._engine.connect(str(address))
        if peer.id != address.engine:
            peer.close()
            raise PeerLost(
                f"the prefill worker at {address} has restarted; if this lasts, restart the router"
            )
        self._logger.info("kvferry pulls from %s over %s", address, peer.transport)
        return peer


def _is_dead(link: "Future[Peer]") -> bool:
    return link.done() and (link.exception() is not None or not link.result().connected)
