"""One request on one rank of the prefill server."""

from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric

from .._serving.blocks import Blocks
from .._serving.mailbox import Note, send
from .._serving.messages import NewStream
from .._serving.outcomes import Fault
from .._serving.tickets import Inputs
from .._serving.workers import whole
from . import _internals
from ._handover import Handover
from ._manager import Manager


class Sender(Handover, BaseKVSender, _internals.SenderAttributes):
    """It offers the whole prompt, and each reader pulls what it lacks.

    What it does with pages follows from the schedule alone, and never from a peer or a failure,
    since all ranks must keep their radix caches alike.
    """

    OTHER = "decode"

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int, **_: Any) -> None:
        super().__init__(mgr, bootstrap_room)
        self._streams = mgr.endpoint.sender
        self._readers = 1
        self._allocated: set[str] = set()
        self._landed: set[str] = set()
        self._metric = KVTransferMetric()
        self._row: int | None = None
        self._is_open = self._sent = False
        self._said: dict[str, bytes] = {}
        # Where the tokens end that its stream has.
        self._added = 0
        # Whether pages are offered before the radix cache has seen them.
        self._offers_early = mgr.rank.can_hold_frees
        self._held_frees: list[Any] = []

    def bind(self, request: Any) -> None:
        super().bind(request)
        self._tokens = _internals.prompt_tokens(request)
        with self._failing_on_error():
            self._streams.open(self._id, NewStream(self._ticket))
            self._is_open = True
        self.advance()

    def _read(self, note: Note) -> None:
        if note.kind == "arrived":
            send(note.peer, self._key, "arrived")
            self._readers = whole(note.fields.get("readers"), range(1, 1 << 16))
            self._check_match(note.fields.get("inputs"), note.fields.get("weights"))
            # A later pipeline stage begins when the first has heard from its own readers.
            for kind, payload in self._said.items():
                send(note.peer, self._key, kind, payload)
        elif note.kind == "allocated":
            self._allocated.add(note.peer.id)
        elif note.kind == "landed":
            self._landed.add(note.peer.id)
            self._complete = len(self._landed) >= self._readers
            size = whole(note.fields.get("bytes"), range(1 << 60))
            self._metric.transfer_total_bytes = (self._metric.transfer_total_bytes or 0) + size

    def _check_match(self, inputs: Any, weights: Any) -> None:
        if inputs != [*self._inputs]:
            is_whole = isinstance(inputs, list) and len(inputs) == len(self._inputs)
            differing = self._inputs.differences(Inputs(*inputs)) if is_whole else ["prompt"]
            raise Fault(
                "other_prompt", f"the two servers' requests differ in {' and '.join(differing)}"
            )
        ours = self.kv_mgr.rank.weights_version
        if not self.kv_mgr.settings.model_id and (ours is None or ours != weights):
            raise Fault(
                "mismatch",
                "a server's weights have been replaced; give the update the same weight_version on "
                "both servers",
            )

    def _has_met_all(self) -> bool:
        return len(self._peers) >= self._readers

    def _peer_aborted(self) -> str:
        return _internals.ABORTED_BY_DECODE

    def _state(self) -> int:
        if self._complete or self._sent:
            return int(KVPoll.Success if self._complete else KVPoll.Transferring)
        ready = len(self._allocated) >= self._readers
        return int(KVPoll.WaitingForInput if ready else KVPoll.Bootstrapping)

    # Decode's notes speak for every pipeline stage, so the first can answer for the others.
    poll_pp_consensus = poll_pp_release = Handover.poll

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._row = aux_index

    def before_forward(self) -> None:
        """Offers the pages that this pass will write, and the cached prefix before them."""
        if self._row is None or not self.kv_mgr.settings.stream:
            return
        written, settled = _internals.progress(self._request)
        end = min(written if self._offers_early else settled, self._tokens)
        if end < self._tokens:
            end -= end % self.kv_mgr.kv_args.page_size
        if end > self._added:
            with self._failing_on_error():
                self._streams.add(self._id, self._blocks_to(end, []))
            self._say("started")

    def _blocks_to(self, end: int, states: list[list[int]]) -> Blocks:
        start, self._added = self._added, end
        ids = self.kv_mgr.rank.pages_of(self._request, start, end) if start < end else []
        return self.kv_mgr.cache.blocks(start, end, ids, states)

    def _say(self, kind: str, payload: bytes = b"") -> None:
        if not (kind in self._said or self._failure):
            self._said[kind] = payload
            self._tell(kind, payload)

    def may_lose_pages(self) -> bool:
        """Whether its stream has pages that the radix cache may swap for its own copies."""
        return self._offers_early and self._added > 0

    def hold(self, frees: list[Any], has_pages: bool) -> None:
        """The radix cache has put off these frees, which it would have made."""
        self._held_frees += frees
        if self._added == self._tokens:
            return
        # The next chunk may need that memory, and would wait for it for ever. So the stream
        # begins again, and keeps to pages that the radix cache has settled.
        if has_pages:
            if self._is_open:
                self._streams.restart(self._id)
            self._added, self._offers_early = 0, False
        self._free_held()

    def _free_held(self) -> None:
        frees, self._held_frees = self._held_frees, []
        self.kv_mgr.rank.apply_frees(frees)

    def send(self, kv_indices: Any, state_indices: Any = None, **_: Any) -> None:
        """Only the last call has states, and only it has anything that is not offered yet."""
        if state_indices is None:
            return
        assert self._row is not None
        self._sent = True
        with self._failing_on_error():
            blocks = self._blocks_to(self._tokens, _internals.state_rows(state_indices))
            if self._is_open:
                self._streams.finish(self._id, blocks, self.last_pass_ended())
        self._say("started")
        if self.kv_mgr.rank.is_last_stage:
            self._say("first token", self.kv_mgr.rank.read_metadata(self._row))

    def before_release(self) -> None:
        """SGLang is about to free the request's pages."""
        if self._added:
            self._let_go()
            self._free_held()

    def _let_go(self) -> None:
        if self._is_open:
            self._is_open = False
            self._streams.withdraw(self._id)

    def get_transfer_metric(self) -> Any:
        return self._metric
