"""How decode's workers tell prefill's what they hold of a request, and of which conversations."""

from collections import deque
from dataclasses import asdict

from .. import Engine, Peer
from .links import Sources
from .mailbox import Mailbox, send
from .messages import Holding, Reports, StepMetadata

_CONVERSATIONS = "conversations"
# A prefill server that is linked later is told of this many.
_RECENT_CONVERSATIONS = 4096


def tell(sources: Sources, ticket: str, holding: Holding) -> None:
    """Only a server with the same inputs has the ticket, and only one with the same model a link."""
    peers = sources.peers()
    for peer, readers in peers:
        send(peer, ticket, "holding", senders=readers, readers=len(peers), holding=asdict(holding))


class Holdings:
    def __init__(self, engine: Engine, mailbox: Mailbox, speaks_for_server: bool) -> None:
        self._engine, self._mailbox, self._speaks = engine, mailbox, speaks_for_server
        self._recent: deque[int] = deque(maxlen=_RECENT_CONVERSATIONS)
        self._told: set[str] = set()
        # By request: its ticket, and the peers that have spoken, each with its number of readers.
        self._requests: dict[str, tuple[str, dict[str, tuple[Peer, int]]]] = {}
        mailbox.expect(_CONVERSATIONS)

    def apply(self, metadata: StepMetadata) -> None:
        for request_id, new in metadata.streams.items():
            if new.listens:
                self._requests[request_id] = new.ticket, {}
                self._mailbox.expect(new.ticket)
        for request_id in *metadata.ended, *metadata.withdrawn:
            if ended := self._requests.pop(request_id, None):
                self._mailbox.forget(ended[0])
        # By a load, the link that its claim asked for has been made.
        if self._speaks and (metadata.conversations or metadata.loads or metadata.declined):
            self._announce(metadata.conversations)

    def _announce(self, marks: list[int]) -> None:
        self._recent.extend(marks)
        peers = {peer.id: peer for peer in self._engine.peers()}
        for id, peer in peers.items():
            if news := marks if id in self._told else [*self._recent]:
                send(peer, _CONVERSATIONS, "marks", marks=news)
        self._told = {*peers}

    def holders(self, request_id: str) -> tuple[Sources, str]:
        """Those that have spoken of a request, and its ticket."""
        ticket, peers = self._requests[request_id]
        return Sources.of(peers.values()), ticket

    def poll(self) -> Reports:
        """A request is reported once, when all the workers that read this one have spoken."""
        self._mailbox.collect()
        reports = Reports()
        for note in self._mailbox.take(_CONVERSATIONS):
            if isinstance(marks := note.fields.get("marks"), list):
                reports.conversations += [it for it in marks if type(it) is int]
        for request_id, (ticket, peers) in self._requests.items():
            for note in self._mailbox.take(ticket):
                match note.fields:
                    case {
                        "senders": int(senders),
                        "readers": int(readers),
                        "holding": {"tokens": int(tokens), **flags},
                    } if note.peer.id not in peers and len(peers) < senders:
                        peers[note.peer.id] = note.peer, readers
                        said = (flags.get(it) is True for it in ("computes", "offered", "lossy"))
                        if len(peers) == senders:
                            reports.holdings.append(
                                (request_id, Holding(tokens, *said), min(peers))
                            )
        return reports
