"""A worker's streams. No call waits for a peer or a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from logging import Logger
from typing import Any

from .. import CompletionQueue, Engine, Pages, Stream, TransferError
from .blocks import Blocks
from .messages import Event, NewStream, StepMetadata

# After a request's id, for the stream in which decode offers its prefix. Most are never pulled.
PREFIX_SUFFIX = " prefix"
ALL_LAYERS = 2**32 - 1
# More steps than a framework has in flight at once.
REMEMBERED_STEPS = 16


@dataclass
class _HttpRequest:
    # It is released if the decode server refuses the request.
    refusal: Stream
    sequences: set[str] = field(default_factory=set)


class Sender:
    def __init__(
        self,
        engine: Engine,
        pages: Callable[[Blocks], list[Pages]],
        threads: Executor,
        logger: Logger,
    ) -> None:
        self._engine, self._pages, self._threads, self._logger = engine, pages, threads, logger
        # Those that are not released yet, by request.
        self._streams: dict[str, Stream] = {}
        # By their refusal's ticket.
        self._http_requests: dict[str, _HttpRequest] = {}
        self._released = CompletionQueue()
        # The framework waits to hear that these requests' pages are free.
        self._ended: set[str] = set()
        self._step = 0
        self._step_ends: dict[int, Event] = {}
        # The streams whose pages this step writes, and those of them that it finishes.
        self._growing: list[Stream] = []
        self._finishing: list[Stream] = []
        self._expired = 0

    def restart_preempted(self, metadata: StepMetadata) -> None:
        """Call this before anything may write to the pages of preempted requests."""
        for request_id in metadata.preempted:
            self.restart(request_id)
        for request_id in metadata.withdrawn:
            self.withdraw(request_id)

    def apply(self, metadata: StepMetadata) -> None:
        self._step = metadata.step
        for request_id, tickets in metadata.streams.items():
            with self._aborting_on_error(request_id):
                self.open(request_id, tickets)
        self.restart_preempted(metadata)
        for request_id, new in metadata.blocks:
            with self._aborting_on_error(request_id):
                if new.step == self._step:
                    self.add(request_id, new.blocks, new.last)
                else:
                    # Only the step that wrote the pages is waited for, and not those queued since.
                    self.finish(request_id, new.blocks, self._step_ends.get(new.step))
        for request_id, succeeded in metadata.ended.items():
            self._ended.add(request_id)
            if not succeeded:
                self._abort(request_id)

    @contextlib.contextmanager
    def _aborting_on_error(self, request_id: str) -> Iterator[None]:
        try:
            yield
        except (TransferError, ValueError) as error:
            self._logger.error("Cannot offer the cache of %r: %s", request_id, error)
            self._abort(request_id)

    def _abort(self, request_id: str) -> None:
        if stream := self._streams.get(request_id):
            stream.abort()

    def open(self, request_id: str, tickets: NewStream) -> None:
        stream = self._streams[request_id] = self._engine.open_stream(ticket=tickets.ticket)
        self._released.watch(stream, (request_id, tickets.refusal))
        if not tickets.refusal:
            return
        if not (http := self._http_requests.get(tickets.refusal)):
            refusal = self._engine.open_stream(ticket=tickets.refusal)
            http = self._http_requests[tickets.refusal] = _HttpRequest(refusal)
            self._released.watch(refusal, (None, tickets.refusal))
        http.sequences.add(request_id)
        if http.refusal.wait(0) == "cancelled":
            stream.abort()

    def add(self, request_id: str, blocks: Blocks, last: bool = False) -> None:
        """These blocks are written by the step that is about to run, or by earlier ones."""
        if stream := self._streams.get(request_id):
            stream.add(self._pages(blocks))
            self._growing.append(stream)
            self._finishing += [stream] * last

    def finish(self, request_id: str, blocks: Blocks, written: Event | None) -> None:
        """These are the last blocks, and all have been written, or will be at the event."""
        if not (stream := self._streams.get(request_id)):
            return
        stream.add(self._pages(blocks))
        if written and not written.query():
            self._threads.submit(_finish_after, written, stream)
        else:
            stream.finish()

    def restart(self, request_id: str) -> None:
        """Returns once the pages that were added may be reused."""
        if stream := self._streams.get(request_id):
            stream.restart()

    def withdraw(self, request_id: str) -> None:
        """Likewise, and ends the stream."""
        if stream := self._streams.get(request_id):
            stream.abort()
            stream.wait()

    def layer_written(self, layer: int, gpu_stream: Any) -> None:
        """This step's pages are final up to this layer, once the GPU's work so far has ended."""
        if self._growing:
            self._engine.mark_ready(self._growing, layer, stream=gpu_stream)

    def end_step(self, gpu_stream: Any, written: Event | None) -> None:
        """All of this step's work has been done, or queued before `written`."""
        self.layer_written(ALL_LAYERS, gpu_stream)
        for stream in self._finishing:
            stream.finish(stream=gpu_stream)
        self._growing, self._finishing = [], []
        if written:
            self._step_ends[self._step] = written
            if len(self._step_ends) > REMEMBERED_STEPS:
                del self._step_ends[next(iter(self._step_ends))]

    def poll(self) -> set[str]:
        """The ended requests whose pages have become free. Each is named once."""
        for completion in self._released.wait(0):
            (request_id, refusal), why = completion.key, completion.result()
            http = self._http_requests.get(refusal)
            if request_id is None:
                for sequence in http.sequences if http and why == "cancelled" else ():
                    self._abort(sequence)
                continue
            if self._streams.get(request_id) is completion.request:
                del self._streams[request_id]
            self._expired += why == "expired" and not request_id.endswith(PREFIX_SUFFIX)
            if http:
                http.sequences.discard(request_id)
                if not http.sequences:
                    self._http_requests.pop(refusal).refusal.abort()
        free = {request_id for request_id in self._ended if request_id not in self._streams}
        self._ended -= free
        return free

    def take_expired(self) -> int:
        expired, self._expired = self._expired, 0
        return expired


def _finish_after(written: Event, stream: Stream) -> None:
    written.synchronize()
    stream.finish()
