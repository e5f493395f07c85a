"""Decides on the prefill server which blocks join each request's stream, and when."""

import math
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .blocks import BlockTable, Group, blocks_of
from .messages import NewBlocks, NewStream, StepMetadata
from .requests import Request
from .settings import Settings
from .tickets import SequenceIndex, cache_ticket, refusal_ticket, request_key
from .transfer_params import Answer, TransferParams
from .workers import Workers

REMEMBERED_HTTP_REQUESTS = 4096


@dataclass
class _Prefill:
    key: str
    answer: Answer
    # Where the tokens end that its stream has in the early groups.
    added: int = 0
    finished: bool = False
    # The last step that computed some of it.
    step: int = 0


class PrefillScheduler:
    def __init__(
        self,
        settings: Settings,
        groups: Mapping[int, Group],
        block_tokens: tuple[int, ...],
        hears_of_preemptions_late: bool,
    ) -> None:
        self._settings, self._groups, self._block_tokens = settings, groups, block_tokens
        # These leave while prefill runs. The others free or rewrite blocks until it has ended.
        self._early = [at for at, group in groups.items() if group.append_only and settings.stream]
        # Some back ends' pages move only whole.
        self._whole = math.lcm(*(block_tokens[at] for at in self._early))
        # A finished stream can be pulled to its end. So where pages may be cleared before a
        # preemption is heard of, it is finished only once the request has ended.
        self._finishes_early = len(self._early) == len(groups) and not hears_of_preemptions_late
        self._requests: dict[str, _Prefill] = {}
        self._keys: OrderedDict[str, tuple[str, set[SequenceIndex]]] = OrderedDict()

    def admit(self, request: Request, metadata: StepMetadata) -> None:
        key, inputs = self._key_for(request), request.inputs(request.tokens)
        ticket = cache_ticket(key, request.index, inputs)
        metadata.streams[request.id] = NewStream(ticket, refusal_ticket(key), self._settings.stream)
        self._requests[request.id] = _Prefill(key, Answer(request.tokens, inputs, request.sampled))

    def _key_for(self, request: Request) -> str:
        """A client may use one id twice. The second use gets a key that only its answer tells."""
        id = request.http_request_id
        if id not in self._keys and self._settings.stream:
            self._keys[id] = request_key(id, self._settings.secret), set()
        elif id not in self._keys or request.index in self._keys[id][1]:
            self._keys[id] = secrets.token_hex(16), set()
        key, sequences = self._keys[id]
        sequences.add(request.index)
        if len(self._keys) > REMEMBERED_HTTP_REQUESTS:
            self._keys.popitem(last=False)
        return key

    def schedule(
        self, request_id: str, end: int, table: Callable[[], BlockTable], metadata: StepMetadata
    ) -> None:
        """This step computes the request's tokens up to `end`."""
        prefill = self._requests[request_id]
        prefill.step, tokens = metadata.step, prefill.answer.tokens
        end = tokens if end >= tokens else end // self._whole * self._whole
        if self._early and end > prefill.added:
            last = self._finishes_early and end == tokens
            self._add(request_id, end, table(), last, metadata)

    def _add(
        self, request_id: str, end: int, table: BlockTable, last: bool, metadata: StepMetadata
    ) -> None:
        prefill = self._requests[request_id]
        starts = dict.fromkeys(self._groups if last else (), 0)
        starts |= dict.fromkeys(self._early, prefill.added)
        blocks = blocks_of(starts, end, table, self._groups)
        metadata.blocks.append((request_id, NewBlocks(blocks, prefill.step, last)))
        prefill.added, prefill.finished = end, last

    def preempt(self, request_id: str, metadata: StepMetadata) -> None:
        prefill = self._requests[request_id]
        if prefill.added:
            prefill.added, prefill.finished = 0, False
            metadata.preempted.append(request_id)

    def withdraw(self, request_id: str, metadata: StepMetadata) -> bool:
        """Ends a request that has offered no page, so that nothing need be kept. False for others."""
        if self._requests[request_id].step:
            return False
        del self._requests[request_id]
        metadata.withdrawn.append(request_id)
        metadata.declined.append(request_id)
        return True

    def finish(
        self, request_id: str, table: BlockTable | None, workers: Workers, metadata: StepMetadata
    ) -> TransferParams | None:
        """What to answer. The request's pages must be kept until the workers report them free.

        `table` is `None` if the request has no cache to hand over.
        """
        prefill = self._requests[request_id]
        if table is not None and not prefill.finished:
            self._add(request_id, prefill.answer.tokens, table, True, metadata)
        del self._requests[request_id]
        metadata.ended[request_id] = table is not None
        if table is None:
            return None
        streamed = self._settings.stream
        return TransferParams(workers, self._block_tokens, streamed, prefill.key, prefill.answer)
