"""Runs Mooncake or NIXL between two processes, and prints the seconds of each request.

Usage: python -m harness.peer mooncake|nixl read|write contiguous|fragmented TOKENS...

The clock covers only the library's calls: address lists are built before it starts, and every
byte is checked after it stops. The library's settings come from the environment.
"""

import importlib
import mmap
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .workload import PAGE_TOKENS, PIECE_BYTES, POOL_PAGES, REGIONS

Numbers = NDArray[np.int64]
PIECES = REGIONS * POOL_PAGES
REGION_BYTES = POOL_PAGES * PIECE_BYTES
WORD_NUMBERS = np.arange(PIECE_BYTES // 8)


class Pool:
    """One side's pages, in huge pages where the system gives them."""

    def __init__(self, is_source: bool, layout: str, pages: int = POOL_PAGES) -> None:
        pieces, self.region_bytes = REGIONS * pages, pages * PIECE_BYTES
        memory = mmap.mmap(-1, pieces * PIECE_BYTES, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.pieces = np.ndarray((pieces, len(WORD_NUMBERS)), np.int64, memory)
        self.address: int = self.pieces.ctypes.data
        if is_source:
            np.add(first_words(np.arange(pieces)), WORD_NUMBERS, out=self.pieces)
        else:
            self.pieces.fill(0)
        self.orders = [self.order(layout, pages, of_source) for of_source in (True, False)]

    @staticmethod
    def order(layout: str, pages: int, of_source: bool) -> Numbers:
        """A side's pages, in the order in which requests take them."""
        shuffle = np.random.default_rng(7 + of_source).permutation
        return shuffle(pages) if layout == "fragmented" else np.arange(pages)

    @staticmethod
    def pieces_of(order: Numbers, places: Numbers) -> Numbers:
        """The pieces, region by region, of the pages at these places in an order."""
        region_starts = np.arange(REGIONS) * len(order)
        return np.add.outer(region_starts, order.take(places, mode="wrap")).flatten()

    def region_addresses(self) -> list[int]:
        return list(range(self.address, self.address + self.pieces.nbytes, self.region_bytes))

    def requests(self, sizes: list[int]) -> Iterator[tuple[Numbers, Numbers]]:
        """Each request's pieces at the source and at the target."""
        start = 0
        for tokens in sizes:
            places = np.arange(start, start := start + tokens // PAGE_TOKENS)
            source, target = (self.pieces_of(order, places) for order in self.orders)
            yield source, target

    def check_and_wipe(self, source: Numbers, target: Numbers) -> None:
        batch = 32  # small enough for the temporaries to stay in the cache
        for start in range(0, len(target), batch):
            expected = first_words(source[start : start + batch]) + WORD_NUMBERS
            landed = target[start : start + batch]
            if (self.pieces[landed] != expected).any():
                raise RuntimeError("a request arrived wrong")
            self.pieces[landed] = 0


def first_words(pieces: Numbers) -> Numbers:
    """The source's words count up from one, so each tells where it came from."""
    return pieces.reshape(-1, 1) * len(WORD_NUMBERS) + 1


class Mooncake:
    def __init__(self, pool: Pool, operation: str, other: Connection, leads: bool) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        self.call = getattr(self.engine, "batch_transfer_sync_" + operation)
        self.expect_zero(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        sizes = REGIONS * [REGION_BYTES]
        self.expect_zero(self.engine.batch_register_memory(pool.region_addresses(), sizes))
        other.send((self.engine.get_rpc_port(), pool.address))
        port, self.their_address = other.recv()
        self.segment, self.own_address = f"127.0.0.1:{port}", pool.address

    @staticmethod
    def expect_zero(status: int) -> None:
        if status:
            raise RuntimeError(f"a Mooncake call failed with status {status}")

    def prepare(self, own: Numbers, theirs: Numbers) -> Callable[[], None]:
        """Mooncake takes what it is given, so runs that both sides share are joined for it."""
        continues = (own[1:] == own[:-1] + 1) & (theirs[1:] == theirs[:-1] + 1)
        continues &= (own[1:] % POOL_PAGES > 0) & (theirs[1:] % POOL_PAGES > 0)
        starts = np.append(0, np.nonzero(~continues)[0] + 1)
        lengths = (np.diff(starts, append=len(own)) * PIECE_BYTES).tolist()
        here = (own[starts] * PIECE_BYTES + self.own_address).tolist()
        there = (theirs[starts] * PIECE_BYTES + self.their_address).tolist()
        return lambda: self.expect_zero(self.call(self.segment, here, there, lengths))

    def assist(self, other: Connection) -> None:
        """Mooncake's own threads answer."""


def describe_pieces(agent: Any, owner: str, address: int, count: int) -> object:
    """Describes all pieces to NIXL once, as vLLM does, so that a request is only indices."""
    starts = address + PIECE_BYTES * np.arange(count)
    rows = np.column_stack([starts, np.full(count, PIECE_BYTES), np.zeros_like(starts)])
    return agent.prep_xfer_dlist(owner, rows.astype(np.uint64), "DRAM")


class Nixl:
    def __init__(self, pool: Pool, operation: str, other: Connection, leads: bool) -> None:
        api = importlib.import_module("nixl_cu12._api")
        settings = api.nixl_agent_config(backends=["UCX"], enable_prog_thread=False)
        self.agent = api.nixl_agent("leader" if leads else "follower", settings)
        self.operation = operation.upper()
        self.agent.register_memory(
            [(address, REGION_BYTES, 0, "") for address in pool.region_addresses()], "DRAM"
        )
        other.send((pool.address, self.agent.get_agent_metadata()))
        their_address, their_metadata = other.recv()
        if leads:
            their_name = self.agent.add_remote_agent(their_metadata)
            self.own_list = describe_pieces(self.agent, "NIXL_INIT_AGENT", pool.address, PIECES)
            self.their_list = describe_pieces(self.agent, their_name, their_address, PIECES)

    def prepare(self, own: Numbers, theirs: Numbers) -> Callable[[], None]:
        lists = self.own_list, np.int32(own), self.their_list, np.int32(theirs)

        def move() -> None:
            request = self.agent.make_prepped_xfer(self.operation, *lists)
            status = self.agent.transfer(request)
            while status != "DONE":
                if status != "PROC":
                    raise RuntimeError(f"a NIXL transfer ended as {status}")
                status = self.agent.check_xfer_state(request)
            request.release()

        return move

    def assist(self, other: Connection) -> None:
        """UCX advances only while it is polled. The pipe is slow to ask, so it is asked rarely."""
        while not other.poll():
            for _ in range(256):
                self.agent.get_new_notifs()


def take_part(arguments: list[str], is_source: bool, other: Connection) -> list[float]:
    """Plays one side. The side that calls the library returns the times."""
    library, operation, layout, *sizes = arguments
    leads = is_source if operation == "write" else not is_source
    pool = Pool(is_source, layout)
    peer = (Nixl if library == "nixl" else Mooncake)(pool, operation, other, leads)
    seconds = []
    for source, target in pool.requests(list(map(int, sizes))):
        if leads:
            move = peer.prepare(source, target) if is_source else peer.prepare(target, source)
            other.recv()
            started = time.perf_counter()
            move()
            seconds.append(time.perf_counter() - started)
            other.send(None)
        else:
            other.send(None)
            peer.assist(other)
            other.recv()
        if not is_source:
            pool.check_and_wipe(source, target)
    other.send(None)
    other.recv()
    return seconds


def main() -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # where the libraries' chatter belongs
    ends = multiprocessing.Pipe()
    is_source = os.fork() == 0
    ends[not is_source].close()
    try:
        seconds = take_part(sys.argv[1:], is_source, ends[is_source])
        print(*seconds, sep="\n", file=results, flush=True)
        if not is_source:
            os.wait()
    except (OSError, EOFError, RuntimeError):
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # the libraries' destructors can take seconds


if __name__ == "__main__":
    main()
