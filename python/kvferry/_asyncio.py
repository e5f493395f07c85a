"""What `await` does on transfers, layers and offers: one completion queue for each event loop."""

import asyncio
import contextlib
import weakref

from ._completions import Completion, CompletionQueue
from ._native import Offer, Transfer

_queues: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, CompletionQueue]" = (
    weakref.WeakKeyDictionary()
)


def _deliver(queue: CompletionQueue) -> None:
    for completion in queue.wait(0):
        if not completion.key.done():
            completion.key.set_result(completion)


def _completion(request: Transfer | Offer, layer: int | None) -> "asyncio.Future[Completion]":
    loop = asyncio.get_running_loop()
    if loop not in _queues:
        queue = CompletionQueue()
        loop.add_reader(queue.fileno(), _deliver, queue)
        _queues[loop] = queue
    future: asyncio.Future[Completion] = loop.create_future()
    _queues[loop].watch(request, future, layer=layer)
    return future


async def result(request: Transfer | Offer, layer: int | None = None) -> object:
    """If it is cancelled it ends the request, and raises only once the pages are free."""
    try:
        completion = await _completion(request, layer)
    except asyncio.CancelledError:
        if isinstance(request, Transfer):
            request.cancel()
        else:
            request.withdraw()
        ended = _completion(request, None)
        while not ended.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise
    return completion.result()
