"""What a request's sender and its receiver have in common.

Their ranks exchange these notes, in this order. Either side may end with `failed`.

    decode   arrived       with its inputs, and the number of ranks that read this one
    prefill  arrived       its stream is open
    decode   allocated     prefill computes nothing until decode has pages
    prefill  started       decode pulls the stream from now on
    prefill  first token   with SGLang's row of metadata
    decode   landed        all of it, from every pipeline stage

Decode does not know which data-parallel rank of prefill has the request, so it writes to all of
them until one answers.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from sglang.srt.disaggregation.base.conn import KVPoll

from .. import Peer, TransferError
from .._serving.mailbox import Note, send
from .._serving.outcomes import FAULTS, reason_for
from .._serving.tickets import SequenceIndex, cache_ticket, request_key
from . import _internals
from ._manager import Manager


class Handover:
    # The other server's role.
    OTHER: str

    def __init__(self, mgr: Manager, bootstrap_room: int) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._key = request_key(str(bootstrap_room), mgr.settings.secret)
        # Those that have said `arrived`, by id.
        self._peers: dict[str, Peer] = {}
        self._deadline = time.monotonic() + mgr.settings.announce_s
        self._failure: str | None = None
        self._complete = False

    def bind(self, request: Any) -> None:
        """SGLang's interface names only a request's room, so a hook gives the request."""
        self._request, self._id = request, str(request.rid)
        self._inputs = self.kv_mgr.inputs_of(request)
        self._ticket = cache_ticket(self._key, SequenceIndex(), self._inputs)
        self.kv_mgr.endpoint.mailbox.expect(self._key)
        self.kv_mgr.open[self] = None

    def poll(self) -> int:
        return int(KVPoll.Failed if self._failure else self._state())

    def advance(self) -> None:
        if not (self._failure or self._complete):
            with self._failing_on_error():
                self._advance()

    def _advance(self) -> None:
        for note in self.kv_mgr.endpoint.mailbox.take(self._key):
            if note.kind == "arrived":
                self._peers[note.peer.id] = note.peer
            # Anything earlier is about another request that had this room.
            if note.peer.id not in self._peers:
                continue
            if note.kind == "failed":
                if note.fields.get("aborted") is True:
                    return self._fail(self._peer_aborted(), "refused")
                why, reason = note.fields.get("why"), note.fields.get("reason")
                return self._fail(
                    f"{self.OTHER} says: {why}", reason if reason in FAULTS else "other"
                )
            self._read(note)
            if self._failure or self._complete:
                return
        self._proceed()
        if self._failure or self._complete:
            return
        if not all(peer.connected for peer in self._correspondents()):
            self._fail(f"the link to the {self.OTHER} server has closed", "peer_lost")
        elif not self._has_met_all() and time.monotonic() > self._deadline:
            why = f"the {self.OTHER} server has not received the request within announce_s"
            self._fail(why, "not_announced")

    @contextlib.contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except (TransferError, ValueError) as error:
            self._fail(str(error), reason_for(error))

    def _tell(self, kind: str, payload: bytes = b"", **fields: Any) -> None:
        for peer in self._correspondents():
            send(peer, self._key, kind, payload, **fields)

    def _fail(self, why: str, reason: str = "other") -> None:
        """SGLang frees the pages next, so this returns only when nothing can touch them."""
        if not self._failure:
            self._failure = why
            self._tell("failed", why=why, reason=reason, aborted=self.failed_by_requested_abort())
            self._let_go()
            self._close()

    def abort(self) -> None:
        self._fail(_internals.ABORTED)

    def failed_by_requested_abort(self) -> bool:
        return self._failure in (_internals.ABORTED, _internals.ABORTED_BY_DECODE)

    def failure_exception(self) -> NoReturn:
        """SGLang calls this on every rank once one has failed."""
        elsewhere = not self._failure
        self._fail("the transfer failed on another rank")
        raise _internals.transfer_error(self.bootstrap_room, str(self._failure), elsewhere)

    def clear(self) -> None:
        self._let_go()
        self._close()

    def _close(self) -> None:
        if self in self.kv_mgr.open:
            del self.kv_mgr.open[self]
            self.kv_mgr.endpoint.mailbox.forget(self._key)

    def _correspondents(self) -> list[Peer]:
        return [*self._peers.values()]

    def _peer_aborted(self) -> str:
        return f"the {self.OTHER} server has aborted the request"

    def _proceed(self) -> None:
        """Does what has become possible without a note."""

    def _read(self, note: Note) -> None:
        raise NotImplementedError

    def _has_met_all(self) -> bool:
        raise NotImplementedError

    def _state(self) -> int:
        raise NotImplementedError

    def _let_go(self) -> None:
        raise NotImplementedError
