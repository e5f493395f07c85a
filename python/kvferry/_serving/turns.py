"""Decides on the prefill server what to do about a prompt of which decode may hold a part.

Decode says what it holds when it gets the request. Waiting for that would delay every first turn,
so decode also announces a mark for each prompt, and prefill waits only for prompts that have one.
"""

import array
import time
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from .messages import Failure, Holding, Reports, Timing
from .settings import Settings

# A mark is a hash of the tokens before a multiple of the stride, and of that place. It lies a few
# tokens before the prompt's end, which the next turn may tokenise differently.
_MARK_STRIDE, _MARK_TOKENS, _MARK_MARGIN = 8, 16, 4
_REMEMBERED_MARKS, _REMEMBERED_LINKS = 1 << 16, 1024
# Decode answers between two of its steps, so prefill waits at least this long.
_LEAST_PATIENCE_S = 0.25
# After this many waits in vain, the router is taken to ask one server after the other.
_MOST_MISSES = 3
# A link that was too slow is tried again after this time.
_LINK_RATE_LASTS_S = 300
_LEAST_PULL_TIME_S = 1


def _mark(tokens: Sequence[int], end: int) -> int:
    return end << 32 | zlib.crc32(array.array("q", tokens[max(0, end - _MARK_TOKENS) : end]))


def marks_of(prompt: Sequence[int]) -> list[int]:
    end = (len(prompt) - _MARK_MARGIN) // _MARK_STRIDE * _MARK_STRIDE
    return [_mark(prompt, end)] if end > 0 else []


@dataclass
class Rate:
    """Seconds for a token, by the latest samples, in which large ones count for more."""

    seconds: float = 0
    tokens: float = 0
    at: float = 0

    def add(self, tokens: int, seconds: float) -> None:
        self.seconds, self.tokens = 0.8 * self.seconds + seconds, 0.8 * self.tokens + tokens
        self.at = time.monotonic()

    def seconds_for(self, tokens: int) -> float:
        """0 until there is a sample."""
        return tokens * self.seconds / self.tokens if self.tokens else 0


@dataclass
class _Turn:
    prompt: Sequence[int]
    arrived: float
    # The step in which it may first be scheduled.
    first_step: int
    # Whether decode is taken to be asked only after prefill has answered.
    in_turn: bool
    # One from each worker, and the engine that said it.
    holdings: list[tuple[Holding, str]] = field(default_factory=list)
    is_marked: bool | None = None
    # Whether it is past waiting.
    decided: bool = False
    # The tokens being pulled, and the outcome of each worker's part.
    pulling: int = 0
    parts: list[Timing | Failure] = field(default_factory=list)
    # The tokens that it began with, when that was, and the server's count of computed tokens then.
    began: tuple[int, float, int] | None = None
    computed_to: int = 0


class Turns:
    def __init__(self, settings: Settings, block_tokens: int) -> None:
        self._settings, self._block_tokens = settings, block_tokens
        self._turns: dict[str, _Turn] = {}
        self._marks: OrderedDict[int, None] = OrderedDict()
        self._compute, self._computed_tokens, self._last_busy_step = Rate(), 0, -1
        self._links: dict[str, Rate] = {}
        # A router asks both servers at once only after an answer of this one.
        self._has_answered = self._has_heard = False
        self._misses = 0
        self.workers = 1

    def admit(self, request_id: str, prompt: Sequence[int], step: int, in_turn: bool) -> None:
        # The workers read marks only in a step, so after a pause one passes first.
        first_step = step + (self._last_busy_step < step - 1)
        self._turns[request_id] = _Turn(prompt, time.monotonic(), first_step, in_turn)

    def note_reports(self, reports: Reports) -> None:
        self._marks.update(dict.fromkeys(reports.conversations))
        while len(self._marks) > _REMEMBERED_MARKS:
            self._marks.popitem(last=False)
        for request_id, holding, engine in reports.holdings:
            self._has_heard, self._misses = True, 0
            if turn := self._turns.get(request_id):
                turn.holdings.append((holding, engine))
        for request_id, outcome in reports.loads:
            if turn := self._turns.get(request_id):
                turn.parts.append(outcome)

    def holding(self, request_id: str) -> Holding | None:
        turn = self._turns.get(request_id)
        return turn.holdings[0][0] if turn and turn.holdings else None

    def prefix_to_pull(self, request_id: str, cached: int, step: int) -> int | None:
        """Where it ends, or 0 for none. `None` while it is worth waiting for decode's word."""
        if not (turn := self._turns.get(request_id)) or turn.decided:
            return 0
        if len(turn.holdings) < self.workers:
            return None if self._waits(turn, cached, step) else 0
        holding = turn.holdings[0][0]
        missing = min(holding.tokens, len(turn.prompt) - 1) - cached
        if not holding.offered or missing < self._block_tokens:
            return 0
        link = self._link(turn).seconds_for(missing)
        return cached + missing if not link or link < self._compute.seconds_for(missing) else 0

    def _waits(self, turn: _Turn, cached: int, step: int) -> bool:
        if turn.in_turn or self._misses >= _MOST_MISSES:
            return False
        if step < turn.first_step:
            return True
        lacking, patience = len(turn.prompt) - cached, _LEAST_PATIENCE_S
        if turn.holdings or self._is_marked(turn):
            patience = max(
                patience, min(self._compute.seconds_for(lacking), self._settings.announce_s)
            )
        # Until a decode server has a link, it has announced nothing.
        elif not self._has_answered or (
            self._has_heard and lacking > self._settings.local_prefill_tokens
        ):
            return False
        if time.monotonic() < turn.arrived + patience:
            return True
        self._misses, turn.in_turn = self._misses + 1, True
        return False

    def _is_marked(self, turn: _Turn) -> bool:
        if turn.is_marked is None:
            ends = range(_MARK_STRIDE, len(turn.prompt) + 1, _MARK_STRIDE)
            turn.is_marked = any(_mark(turn.prompt, end) in self._marks for end in ends)
        return turn.is_marked

    def _link(self, turn: _Turn) -> Rate:
        engine = min(engine for _, engine in turn.holdings)
        rate = self._links.pop(engine, None)
        if not rate or rate.at < time.monotonic() - _LINK_RATE_LASTS_S:
            rate = Rate()
        self._links[engine] = rate
        if len(self._links) > _REMEMBERED_LINKS:
            del self._links[next(iter(self._links))]
        return rate

    def begin(self, request_id: str, pulled: int) -> float:
        """The request has its blocks. Returns the time after which computing is the better bet."""
        if not (turn := self._turns.get(request_id)) or turn.decided:
            return 0
        turn.decided, turn.pulling = True, pulled
        return self._time_to_pull(pulled)

    def end_pull(self, request_id: str) -> int | None:
        """Every worker has ended it. The tokens that landed, or `None` if it was no pull."""
        if not (turn := self._turns.get(request_id)) or not turn.pulling:
            return None
        tokens, turn.pulling = turn.pulling, 0
        landed = [it.landed - it.asked for it in turn.parts if isinstance(it, Timing)]
        if len(landed) == self.workers:
            self._link(turn).add(tokens, max(landed))
            return tokens
        # Other failures say nothing of the link's speed.
        if any(isinstance(it, Failure) and it.reason == "timeout" for it in turn.parts):
            self._link(turn).add(tokens, 2 * self._time_to_pull(tokens))
        return 0

    def _time_to_pull(self, tokens: int) -> float:
        return max(self._compute.seconds_for(tokens), _LEAST_PULL_TIME_S)

    def note_step(self, step: int, spans: dict[str, tuple[int, int]]) -> None:
        """This step computes these tokens of each request, from the first to the end."""
        for request_id, (start, end) in spans.items():
            if turn := self._turns.get(request_id):
                turn.began = turn.began or (start, time.monotonic(), self._computed_tokens)
                turn.computed_to = end
        if spans:
            self._last_busy_step = step
            self._computed_tokens += sum(end - start for start, end in spans.values())

    def finish(self, request_id: str, succeeded: bool) -> int:
        """How many of the tokens that were computed here decode had, or has computed too."""
        self._has_answered = True
        holding, turn = self.holding(request_id), self._turns.pop(request_id, None)
        if not (turn and turn.began):
            return 0
        start, began, computed_before = turn.began
        if succeeded:
            self._compute.add(self._computed_tokens - computed_before, time.monotonic() - began)
        theirs = (
            len(turn.prompt) if holding and holding.computes else holding.tokens if holding else 0
        )
        return max(0, min(theirs, turn.computed_to) - start)
