"""Notes that the workers of two servers send each other about a request."""

import contextlib
import json
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import Engine, Peer, PeerLost


@dataclass(frozen=True)
class Note:
    peer: Peer
    kind: str
    fields: dict[str, Any]
    payload: bytes


def send(peer: Peer, key: str, kind: str, payload: bytes = b"", **fields: Any) -> None:
    """`key` names the request. Whoever waits for an answer must also watch the link."""
    with contextlib.suppress(PeerLost):
        peer.send_message(json.dumps([key, kind, fields]).encode() + b"\n" + payload)


class Mailbox:
    """Keeps notes by request, since either server may hear of a request first."""

    def __init__(self, engine: Engine, keep_s: float) -> None:
        self._engine, self._keep_s = engine, keep_s
        # Oldest first, each with the time of its first note.
        self._unread: dict[str, tuple[float, deque[Note]]] = {}
        # The requests that are here, whose notes are kept for any time.
        self._expected: dict[str, deque[Note]] = {}

    def expect(self, key: str) -> None:
        self._expected.setdefault(key, self._unread.pop(key, (0, deque()))[1])

    def forget(self, key: str) -> None:
        if notes := self._expected.pop(key, None):
            self._unread[key] = time.monotonic(), notes

    def collect(self, timeout: float = 0) -> None:
        now = time.monotonic()
        while (
            self._unread and self._unread[key := next(iter(self._unread))][0] < now - self._keep_s
        ):
            del self._unread[key]
        while received := self._engine.next_message(timeout):
            timeout, (header, _, payload) = 0, received[1].partition(b"\n")
            with contextlib.suppress(ValueError, RecursionError):
                match json.loads(header):
                    case [str(key), str(kind), dict(fields)]:
                        notes = self._expected.get(key)
                        if notes is None:
                            notes = self._unread.setdefault(key, (now, deque()))[1]
                        notes.append(Note(received[0], kind, fields, payload))

    def take(self, key: str) -> Iterator[Note]:
        notes = self._expected.get(key)
        while notes:
            yield notes.popleft()
