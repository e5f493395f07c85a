"""An engine in a process of its own, which a test can stop, starve or put in a network namespace.

`Remote` starts this file as a script, and calls the methods of its `Node`.
"""

import json
import os
import resource
import select
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import kvferry
import numpy as np

PAGE_BYTES = 1 << 16
PATIENCE = 60


class Node:
    def start(self, pages: int = 4, shared: bool = False, **config: Any) -> str:
        layout = kvferry.Layout.paged(
            "m", "bf16", layers=2, kv_heads=4, head_bytes=256, pages=pages
        )
        size = pages * PAGE_BYTES
        pool: Any = kvferry.Pool.shared(size) if shared else np.zeros(size, np.uint8)
        self.memory, self.pages = np.asarray(pool), kvferry.Pages(range(pages))
        self.engine = kvferry.Engine(layout, [pool], **config)
        return self.engine.address

    def connect(self, address: str) -> str:
        self.peer = self.engine.connect(address)
        return self.peer.transport

    def needs_checksum(self) -> bool:
        return self.peer.needs_checksum

    def connected(self) -> bool:
        return self.peer.connected

    def _pattern(self, seed: int) -> Any:
        return np.random.default_rng(seed).integers(1, 255, self.memory.size, np.uint8)

    def offer(self, seed: int, push: bool = False, layer_by_layer: bool = False) -> str:
        self.memory[:] = self._pattern(seed)
        to = self.peer if push else None
        self.lease = self.engine.offer(self.pages, push_to=to, layer_by_layer=layer_by_layer)
        return self.lease.ticket

    def mark_ready(self, layer: int) -> None:
        self.lease.mark_ready(layer)

    def released(self) -> str | None:
        return self.lease.wait()

    def take_notice(self) -> str:
        notice = self.engine.next_notice(PATIENCE)
        assert notice
        self.peer = notice.peer
        return notice.ticket

    def begin(self, ticket: str, **options: Any) -> None:
        self.memory[:] = 0
        self.transfer = self.peer.pull(ticket, self.pages, **options)

    def first_layer_is(self, seed: int) -> bool:
        self.transfer.wait_for_layer(0)
        half = self.memory.size // 2
        return bool((self.memory[:half] == self._pattern(seed)[:half]).all())

    def landed(self, seed: int) -> bool:
        self.transfer.wait()
        return bool((self.memory == self._pattern(seed)).all())

    def make_warnings(self, count: int) -> None:
        for _ in range(count):
            try:
                self.peer.pull("0" * 32, self.pages).wait()
            except kvferry.Refused:
                pass

    def limit(self, name: str, value: int | None) -> None:
        kind = getattr(resource, f"RLIMIT_{name}")
        most = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if value is None else value, most))

    def become(self, user: int) -> None:
        os.setuid(user)

    def fork(self, then: str) -> int:
        if child := os.fork():
            return child
        if then == "linger":
            os.close(1)
            time.sleep(PATIENCE)
        elif then == "close":
            self.peer.close()
            self.engine.close()
            del self.lease
        elif then == "use":
            self._use_in_child()
        sys.exit(0)

    def _use_in_child(self) -> None:
        calls: list[Callable[[], object]] = [
            lambda: self.engine.offer(self.pages),
            lambda: self.engine.connect("127.0.0.1:1"),
            lambda: self.peer.pull("0" * 32, self.pages),
            lambda: self.peer.claim("0" * 32),
            self.engine.metrics,
            self.engine.next_notice,
            self.lease.wait,
            self.lease.withdraw,
        ]
        for call in calls:
            try:
                call()
                sys.exit(f"{call} worked")
            except kvferry.TransferError as error:
                assert "after a fork" in str(error)
        sender, receiver = Node(), Node()
        receiver.start()
        receiver.connect(sender.start())
        receiver.begin(sender.offer(9))
        assert receiver.landed(9)

    def reap(self, child: int) -> int:
        return os.waitpid(child, 0)[1]

    def close(self) -> None:
        self.engine.close()


class Remote:
    def __init__(self, prefix: Sequence[str] = (), **options: Any) -> None:
        command = [*prefix, sys.executable, "-W", "ignore", __file__]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options)

    def ask(self, method: str, *args: Any, **keywords: Any) -> None:
        print(json.dumps([method, args, keywords]), file=self.process.stdin, flush=True)

    def answer(self) -> Any:
        output = self.process.stdout
        assert output and select.select([output], [], [], PATIENCE)[0], "the node hangs"
        error, value = json.loads(output.readline())
        if error:
            raise getattr(kvferry, error)(value)
        return value

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any, **keywords: Any) -> Any:
            self.ask(method, *args, **keywords)
            return self.answer()

        return call


def assert_moves(sender: Remote, receiver: Remote, seed: int = 1, **options: Any) -> None:
    receiver.begin(sender.offer(seed), **options)
    assert receiver.landed(seed)
    assert sender.released() == "delivered"


def eventually(holds: Callable[[], object], within: float = PATIENCE) -> None:
    end = time.monotonic() + within
    while not holds():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)


if __name__ == "__main__":
    node = Node()
    for line in sys.stdin:
        method, args, keywords = json.loads(line)
        try:
            reply = [None, getattr(node, method)(*args, **keywords)]
        except kvferry.TransferError as failure:
            reply = [type(failure).__name__, str(failure)]
        print(json.dumps(reply), flush=True)
