"""Learning of many ends in one call."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from ._native import Claim, Offer, RawQueue, Receipt, StreamState, Transfer


@dataclass(frozen=True)
class Completion:
    """Something that was watched has ended, or a claimed stream has advanced."""

    request: Transfer | Offer | Claim
    key: Any
    layer: int | None
    # How far a claim's stream has come. `None` when the claim has ended, which is reported last.
    state: StreamState | None = None
    _error: BaseException | None = field(default=None, repr=False)

    def result(self) -> Receipt | StreamState | str | None:
        """Returns or raises, at once, what `wait` or `wait_for_layer` would have.

        For a claim it returns `state`, or raises the error that has ended the claim or its pull.
        """
        if self._error:
            raise self._error
        if isinstance(self.request, Claim):
            return self.state
        if isinstance(self.request, Transfer) and self.layer is not None:
            self.request.wait_for_layer(self.layer)
            return None
        return self.request.wait()


class CompletionQueue:
    """Collects the ends of transfers, layers and offers, and the news of streams, of any engines."""

    def __init__(self) -> None:
        self._queue = RawQueue()
        self._ids = itertools.count()
        self._watched: dict[int, Completion] = {}

    def fileno(self) -> int:
        """A descriptor that is readable exactly while completions wait."""
        return self._queue.fileno()

    def watch(
        self, request: Transfer | Offer | Claim, key: Any = None, *, layer: int | None = None
    ) -> None:
        """Reports the end once, or with `layer` that all layers up to it are ready.

        For a claim it also reports its stream's latest state whenever that has changed, and goes on
        while the claim is pulled. The queue keeps the request alive until its end.
        """
        id = next(self._ids)
        # Another thread may collect it as soon as it is watched.
        self._watched[id] = Completion(request, key, layer)
        try:
            self._queue.watch(request, id, layer)
        except Exception:
            del self._watched[id]
            raise

    def wait(self, timeout: float | None = None) -> list[Completion]:
        """All completions, oldest first, waiting up to `timeout` for one. `wait(0)` polls."""
        completions = []
        for id, state, error in self._queue.wait(timeout):
            # Another thread may have collected a claim's end since this state was taken.
            if watched := self._watched.get(id) if state else self._watched.pop(id):
                completions.append(replace(watched, state=state, _error=error))
        return completions
