"""One request on one rank of the decode server."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll

from .. import Peer
from .._serving.blocks import Blocks
from .._serving.links import Sources
from .._serving.mailbox import Note, send
from .._serving.messages import Failure, NewClaim, StepMetadata, Timing
from .._serving.outcomes import Fault
from .._serving.timings import row_of
from .._serving.workers import Workers
from . import _bootstrap, _internals
from ._handover import Handover
from ._manager import Manager

# Each of these waits for as long as prefill takes.
_asking_again = ThreadPoolExecutor(64, "kvferry-recompute")


class Receiver(Handover, BaseKVReceiver, _internals.ReceiverAttributes):
    OTHER = "prefill"

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_room)
        self._sources: list[Sources] = []
        # The data-parallel ranks that may have the request, with this rank's peers in each.
        self._candidates: list[tuple[Workers, list[Peer]]] = []
        self._blocks: Blocks | None = None
        self._started = self._is_loading = False
        self._timing: Timing | None = None
        self._metadata: bytes | None = None
        self._asked_again: Future[None] | None = None
        self._created = time.time()

    def bind(self, request: Any) -> None:
        super().bind(request)
        self._found = self.kv_mgr.directory.find(*_internals.bootstrap_address(request))
        self.advance()

    def init(self, prefill_dp_rank: int) -> None:
        """The rank that has the request says so itself."""

    def _proceed(self) -> None:
        if not self._candidates:
            self._introduce()
        if self._asked_again and self._asked_again.done():
            self._asked_again.result()
        if self._blocks and self._started and self._has_met_all() and not self._is_loading:
            self._load(self._blocks)
        match self.kv_mgr.loads.get(self._id) if self._is_loading else None:
            case Failure(error=error, reason=reason):
                raise Fault(reason, error)
            case Timing() as timing if self._metadata is not None:
                self.kv_mgr.rank.write_metadata(self._row, self._metadata)
                self._timing, self._complete = timing, True
                self._tell("landed", bytes=timing.bytes)

    def _introduce(self) -> None:
        if not self._found.done():
            return
        replicas = self._found.result().replicas
        self._sources = self._sources or [self.kv_mgr.endpoint.links.sources(it) for it in replicas]
        if not all(it.are_settled() for it in self._sources):
            return
        links = [it.peers() for it in self._sources]
        ours: dict[str, Any] = {"inputs": self._inputs, "weights": self.kv_mgr.rank.weights_version}
        for workers, peers in zip(replicas, links, strict=True):
            self._candidates.append((workers, [peer for peer, _ in peers]))
            for peer, readers in peers:
                send(peer, self._key, "arrived", readers=readers, **ours)

    def _read(self, note: Note) -> None:
        if note.kind == "arrived":
            found = [it for it in self._candidates if any(note.peer.id == p.id for p in it[1])]
            if found and len(self._candidates) > 1:
                self._candidates = found
                # The other ranks keep this request's notes, and would take them for a later one's.
                rank = self._found.result().replicas.index(found[0][0])
                _internals.keep_prefill_rank(self._request, rank)
        elif note.kind == "started":
            self._started = True
        elif note.kind == "first token":
            self._metadata = note.payload

    def _correspondents(self) -> list[Peer]:
        return [peer for _, peers in self._candidates for peer in peers]

    def _has_met_all(self) -> bool:
        peers = self._correspondents()
        return bool(peers) and all(peer.id in self._peers for peer in peers)

    def _state(self) -> int:
        if self._complete or self._blocks:
            return int(KVPoll.Success if self._complete else KVPoll.Transferring)
        return int(KVPoll.WaitingForInput if self._candidates else KVPoll.Bootstrapping)

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        start, end = decode_prefix_len or 0, _internals.prompt_tokens(self._request)
        states = _internals.state_rows(state_indices or [])
        self._blocks = self.kv_mgr.cache.blocks(start, end, kv_indices.tolist(), states)
        self._row, self._missing = aux_index, end - start
        if not self._failure:
            self._tell("allocated")

    def ask_prefill_again(self, request: dict[str, Any]) -> None:
        self._deadline = time.monotonic() + self.kv_mgr.settings.announce_s
        self._asked_again = _asking_again.submit(_generate, self._found.result(), request)

    def _load(self, blocks: Blocks) -> None:
        self._is_loading, self.kv_mgr.loads[self._id] = True, None
        claim = NewClaim(self._candidates[0][0], self._ticket, early=False)
        work = StepMetadata(claims={self._id: claim}, loads={self._id: blocks})
        # SGLang gives a request's pages only once no pass can write them.
        self.kv_mgr.endpoint.receiver.apply(work, pages_free=None)

    def _let_go(self) -> None:
        if self._is_loading:
            self._is_loading = False
            self.kv_mgr.endpoint.receiver.cancel(self._id)
            del self.kv_mgr.loads[self._id]

    def _fail(self, why: str, reason: str = "other") -> None:
        if not self._failure and why == _internals.ABORTED:
            self._count("aborted,")
        elif not self._failure:
            self._count(f"failed,{reason}")
            self.kv_mgr.count([("failed_loads", 1)])
            if self.kv_mgr.rank.is_leader:
                failure = Failure(self._created, time.time(), why, reason)
                self.kv_mgr.timings.append(self._row_of([failure]))
        super()._fail(why, reason)

    def _count(self, outcome: str) -> None:
        if self.kv_mgr.rank.is_leader:
            self.kv_mgr.count([(f"requests,{outcome}", 1)])

    def clear(self) -> None:
        """After a success, SGLang calls this on all ranks in the same turn."""
        super().clear()
        wanted = _internals.asks_for_timing(self._request)
        if self._failure or not self._timing:
            return
        self._count("loaded,")
        if wanted or self.kv_mgr.writes_timings:
            row = self._row_of(self.kv_mgr.rank.gather(self._timing))
            if self.kv_mgr.rank.place.rank == 0:
                self.kv_mgr.timings.append(row)
            if wanted:
                _internals.add_to_answer(self._request, "kvferry_timing", row)

    def _row_of(self, parts: list[Any]) -> dict[str, Any]:
        settings, tokens = self.kv_mgr.settings, self._missing if self._blocks else 0
        peer = str(self._candidates[0][0][0][0]) if self._candidates else ""
        return row_of(self._id, tokens, parts, settings.codec, peer, settings.stream)


def _generate(server: _bootstrap.PrefillServer, request: dict[str, Any]) -> None:
    content = json.dumps(request).encode(), {"Content-Type": "application/json"}
    try:
        status, _ = _bootstrap.call(
            server.host, server.http_port, "POST", "/generate", None, *content
        )
    except OSError as error:
        raise ValueError(f"cannot ask prefill for the retracted request: {error}") from None
    if status != 200:
        raise ValueError(f"prefill refused the retracted request with the status {status}")
