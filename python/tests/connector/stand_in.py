"""vLLM's real scheduler and cache manager around a stand-in for its model runner, in one process.

It needs no compiled part of vLLM, so it also runs versions whose CPU back end cannot be built. The
stand-in writes a number for each token that depends on the whole prompt before it, and fails if
a later step reads any other.
"""

import itertools
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from kvferry.vllm import _layout, _worker
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, WINDOW, POOLED = 16, 40, 4
ASK = {"do_remote_decode": True}
_suffixes = itertools.count()


def configure(arguments: Any) -> Any:
    """Leaves out the platform's demands on the machine."""
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        return arguments.create_engine_config()


def _group(kind: str, names: list[str], block: int) -> Any:
    heads = {"num_kv_heads": 1, "head_size": 1, "dtype": torch.int32}
    state = {"shapes": ((2,),), "dtypes": (torch.int32,), "page_size_padded": 8 * block}
    if not hasattr(kv, "ManagerConfig"):
        specs = {
            "full": lambda: kv.FullAttentionSpec(block, **heads),
            "latent": lambda: kv.MLAAttentionSpec(block, **heads | {"head_size": 2}),
            "window": lambda: kv.SlidingWindowSpec(block, sliding_window=WINDOW, **heads),
            "ring": lambda: kv.CircularBufferSpec(block, **heads),
            "state": lambda: kv.MambaSpec(2048, **state),
        }
        return kv.KVCacheGroupSpec(names, specs[kind]())
    manager, params, spec = {
        "full": (managers.FullAttentionManager, {}, kv.AttentionSpec(block, **heads)),
        "latent": (
            managers.FullAttentionManager,
            {},
            kv.MLAAttentionSpec(block, **heads | {"head_size": 2}),
        ),
        "window": (
            managers.SlidingWindowManager,
            {"sliding_window": WINDOW},
            kv.AttentionSpec(block, **heads),
        ),
        "ring": (managers.CircularBufferManager, {}, kv.AttentionSpec(block, **heads)),
        "state": (managers.MambaManager, {}, kv.MambaSpec(2048, **state)),
    }[kind]
    policy = kv.ManagerConfig(manager, manager.Params(**params))
    return kv.KVCacheGroup(dict.fromkeys(names, spec), policy, spec.block_size)


def _values(tokens: Sequence[int]) -> list[int]:
    running = itertools.accumulate(tokens, lambda sum, it: zlib.crc32(b"%d" % it, sum), initial=0)
    return [value >> 2 for value in running][1:]


class StandIn:
    """One server. `kinds` names its cache groups, of two layers each."""

    def __init__(
        self,
        model: Path,
        kinds: Sequence[str],
        settings: dict[str, Any],
        blocks: int = 200,
        block: int = BLOCK,
        policy: str = "recompute",
    ) -> None:
        transfer = KVTransferConfig(
            kv_connector="NixlConnector",  # As under Dynamo.
            kv_connector_module_path="kvferry.vllm",
            kv_role="kv_both",
            kv_connector_extra_config=settings,
            kv_load_failure_policy=policy,
        )
        arguments = EngineArgs(
            model=str(model),
            skip_tokenizer_init=True,
            enforce_eager=True,
            block_size=block,
            max_num_batched_tokens=200,
            max_num_seqs=8,
            enable_prefix_caching="state" not in kinds,
            async_scheduling=False,
            disable_hybrid_kv_cache_manager=False,
            kv_transfer_config=transfer,
        )
        config = configure(arguments)
        config.cache_config.num_gpu_blocks = blocks
        self._kinds, self._block = kinds, block
        self._names = [
            [f"layers.{at + len(kinds) * n}.attn" for n in (0, 1)] for at in range(len(kinds))
        ]
        groups = [
            _group(kind, names, block) for kind, names in zip(kinds, self._names, strict=True)
        ]
        described = kv.KVCacheConfig(blocks, [], groups)
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(described, config)
        described.hash_block_size, described.cache_hit_alignment_tokens = sizes[1], sizes[0]
        self.scheduler = Scheduler(config, described, StructuredOutputManager(config), *sizes)
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)

        names = itertools.chain(*self._names)
        self._caches = {name: torch.zeros(blocks, 1, block, 2, dtype=torch.int32) for name in names}
        self.worker = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, described)
        with (
            mock.patch.object(_worker, "get_tensor_model_parallel_rank", lambda: 0),
            mock.patch.object(_layout.CacheMap, "_holds_tokens_in_order", lambda _: True),
        ):
            self.worker.register_kv_caches(self._caches)
        handshake = {(0, 0): self.worker.get_handshake_metadata()}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshake)
        self._take_stats = self.scheduler.connector.get_kv_connector_stats
        self.scheduler.connector.get_kv_connector_stats = self._count
        # By request: how many prompt tokens it has computed, and its answer's parameters.
        self.computed: dict[str, int] = {}
        self.answers: dict[str, Any] = {}
        self.failed: set[str] = set()
        self.loaded_tokens = 0
        # By series, as the metrics would have them.
        self.counted: Counter[str] = Counter()

    def add(
        self,
        id: str,
        tokens: Sequence[int],
        params: Any,
        new_tokens: int = 1,
        api: str = "chatcmpl-",
        **more: Any,
    ) -> str:
        id = f"{api}{id}-{next(_suffixes):08x}"
        extra = {"kv_transfer_params": params}
        sampling = SamplingParams(
            max_tokens=new_tokens,
            ignore_eos=True,
            extra_args=extra,
            prompt_logprobs=more.pop("prompt_logprobs", None),
        )
        self.scheduler.add_request(
            Request(id, list(tokens), sampling, None, block_hasher=self._hasher, **more)
        )
        self.computed[id] = 0
        return id

    def _count(self) -> None:
        if stats := self._take_stats():
            self.counted.update({series: sum(values) for series, values in stats.data.items()})

    def holds_pages(self) -> bool:
        return bool(self.scheduler.kv_cache_manager.usage or self.scheduler.requests)

    def step(self) -> None:
        output = self.scheduler.schedule()
        for blocks in output.kv_connector_metadata.step.loads.values():
            self.loaded_tokens += blocks.tokens - min(blocks.starts.values(), default=blocks.tokens)
        self.worker.handle_preemptions(output.kv_connector_metadata)
        self.worker.bind_connector_metadata(output.kv_connector_metadata)
        batch = {self.scheduler.requests[id]: n for id, n in output.num_scheduled_tokens.items()}
        for layer, group in itertools.product((0, 1), range(len(self._kinds))):
            for request, count in batch.items():
                self._compute(request, count, group, layer)
            if batch and self._kinds[group] != "state":
                self.worker.save_kv_layer(self._names[group][layer], None, None)
        for request, count in batch.items():
            left = request.num_prompt_tokens - (request.num_computed_tokens - count)
            self.computed[request.request_id] += max(0, min(count, left))
        self.worker.wait_for_save()
        results = self.worker.get_transfer_results(output.finished_req_ids)
        news = KVConnectorOutput(results.finished_sending, results.finished_recving)
        news.failed_recving = results.failed_recving
        news.kv_connector_worker_meta = self.worker.build_connector_worker_meta()
        ids = [request.request_id for request in batch]
        fields = {"req_id_to_index": {id: at for at, id in enumerate(ids)}}
        ran = ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=[[7] * (it.num_computed_tokens >= it.num_tokens) for it in batch],
            kv_connector_output=news,
            **fields if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__ else {},
        )
        for outputs in self.scheduler.update_from_output(output, ran).values():
            ended = [it for it in outputs.outputs if it.finished]
            self.failed |= {it.request_id for it in ended if str(it.finish_reason) == "error"}
            self.answers |= {it.request_id: it.kv_transfer_params for it in ended}

    def _compute(self, request: Any, count: int, group: int, layer: int) -> None:
        kind, cache = self._kinds[group], self._caches[self._names[group][layer]]
        table = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)[group]
        end = request.num_computed_tokens
        values = torch.tensor(_values(request.all_token_ids[:end]), dtype=torch.int32) + layer
        start = end - count
        if kind == "state":
            assert not start or cache[table[-1], 0, 0, 0] == values[start - 1], "wrong state"
            cache[table[-1], 0, 0, 0] = values[-1]
            return
        if kind == "ring":
            # As in a compressor, it holds the tokens of the open pool, and no others.
            ring, open_pool = cache[table[0], 0, :, 0], torch.arange(start - start % POOLED, start)
            assert ring[open_pool % self._block].equal(values[open_pool]), "a wrong ring"
            open_pool = torch.arange(end - end % POOLED, end)
            ring.zero_()[open_pool % self._block] = values[open_pool]
            return
        first = max(0, start - WINDOW + 1) if kind == "window" else 0
        places = torch.arange(first, end)
        blocks, slots, old = (
            torch.tensor(table)[places // self._block],
            places % self._block,
            start - first,
        )
        assert cache[blocks[:old], 0, slots[:old], 0].equal(values[first:start]), "a wrong cache"
        cache[blocks[old:], 0, slots[old:], 0] = values[start:]


def run(servers: Sequence[StandIn], until: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not until():
        assert time.monotonic() < deadline, "it never happened"
        for server in servers:
            server.step()


def settle(*servers: StandIn) -> None:
    run(servers, lambda: not any(server.holds_pages() for server in servers))


def pair(
    model: Path,
    kinds: Sequence[str] = ("full",),
    stream: bool = True,
    blocks: int = 200,
    decode_block: int = BLOCK,
    **more: Any,
) -> tuple[StandIn, StandIn]:
    settings = {"stream": stream, "lease_s": 600} | more
    prefill = StandIn(model, kinds, settings, blocks)
    return prefill, StandIn(model, kinds, settings, block=decode_block)


def one_after_the_other(
    prefill: StandIn, decode: StandIn, tokens: Sequence[int], first: Any = None, second: Any = None
) -> tuple[int, Any]:
    asked = prefill.add(uuid.uuid4().hex, tokens, ASK, **first or {})
    run([prefill], lambda: asked in prefill.answers)
    params = prefill.answers[asked]
    loaded = decode.add(uuid.uuid4().hex, tokens, params, 3, **second or {})
    settle(prefill, decode)
    return decode.computed[loaded], params


def identity_of(prefill: StandIn, decode: StandIn) -> Any:
    """What the router remembers of a prefill server after its first request."""
    return one_after_the_other(prefill, decode, [10, 11, 12])[1]["remote_engine_id"]


def both_at_once(
    prefill: StandIn,
    decode: StandIn,
    identity: Any,
    tokens: Sequence[int],
    new_tokens: int = 3,
    **more: Any,
) -> tuple[str, str]:
    id = uuid.uuid4().hex
    params = {"do_remote_prefill": True, "remote_engine_id": identity, "remote_request_id": id}
    return prefill.add(id, tokens, ASK, **more), decode.add(id, tokens, params, new_tokens, **more)
