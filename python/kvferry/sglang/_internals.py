"""All that the back end takes from SGLang beyond the classes of `disaggregation.base.conn`.

SGLang imports this in every process, so it imports the rest of SGLang only where that is needed.
"""

import array
import ctypes
import functools
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from .._serving.adapters import Adapter
from .._serving.identity import config_facts
from .._serving.tickets import digest
from .._serving.workers import Address, Place, Workers
from .._weights import local_folder
from ._buffers import Attention, Group, State

if TYPE_CHECKING:
    from .._serving.endpoint import Endpoint

NAME, TESTED_VERSION = "kvferry", "1.0."
# By these words SGLang tells an abort from a failure.
ABORTED, ABORTED_BY_DECODE = "Aborted by AbortReq.", "Aborted by decode-side abort notification."
# These load the model's own files. Others take weights from elsewhere, or make them up.
_FROM_FILES = ("auto", "safetensors", "pt", "fastsafetensors", "mistral")
# The flags that change the cache, beside the model's config.
_SHAPING = (
    *("model_impl", "modelopt_quant", "quantize_and_serve", "rl_quant_profile"),
    *("indexer_kv_cache_dtype", "speculative_algorithm", "enable_mis"),
)
# Each with the value at which it is off.
_REFUSED = {
    "attn_cp_size": (1, "context parallelism"),
    "dcp_size": (1, "decode context parallelism"),
    "enable_kv_cache_sharding": (False, "a cache that is sharded by page"),
    "enable_dsa_cache_layer_split": (False, "a cache that is split by layer"),
    "enable_hisparse": (False, "HiSparse"),
    "enable_unified_memory": (False, "unified memory"),
    "enable_memory_saver": (False, "releasing memory, which peers may have open"),
    "enable_pd_role_switch": (False, "switching roles"),
    "disaggregation_decode_allocation_policy": ("early", "allocating after prefill"),
    "disaggregation_decode_host_receive_threshold": (1, "receiving into host memory"),
    "disaggregation_enable_kv_checksum": (False, "SGLang's checksum; use kvferry's own"),
    "dllm_algorithm": (None, "diffusion models"),
}


def _hook(target: str, hook: Callable[..., Any]) -> None:
    """`hook` gets the original, and then its arguments."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def register_back_end(class_for: Callable[[str], Any], check: Callable[[], None]) -> None:
    """It runs `check` while SGLang resolves flags that choose this back end."""
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.disaggregation.utils import TransferBackend

    member = object.__new__(TransferBackend)
    member._name_, member._value_ = NAME.upper(), NAME
    TransferBackend._value2member_map_[NAME] = member

    def choose(original: Any, backend: Any, role: Any) -> Any:
        return class_for(role.value) if backend is member else original(backend, role)

    def resolve(args: Any, previous: Any) -> None:
        previous(args)
        if args.disaggregation_transfer_backend == NAME:
            check()

    _hook("disaggregation.utils.get_kv_class", choose)
    register_resolution_hook("handle_pd_disaggregation")(resolve)
    add_disagg_transfer_backend_choices([NAME])


def args_class() -> Any:
    from sglang.srt.disaggregation.base.conn import KVArgs

    return KVArgs


def own_host() -> str:
    from sglang.srt.utils.network import get_local_ip_auto

    return str(get_local_ip_auto())


def transfer_error(room: int, why: str, on_another_rank: bool) -> Exception:
    from sglang.srt.disaggregation.common.conn import KVTransferError

    error: Exception = KVTransferError(room, why, on_another_rank)
    return error


class ManagerAttributes:
    """What the schedulers read of a manager. It makes them hand every request over at once."""

    deferred_bootstrap = None
    prefill_info_table = SimpleNamespace(get=lambda _address: SimpleNamespace(dp_size=1))


class SenderAttributes:
    _next_send_wait_event: Any = None

    def last_pass_ended(self) -> Any:
        """An event, unless SGLang has waited for the pass already."""
        return self._next_send_wait_event


class ReceiverAttributes:
    conclude_state = None
    require_staging = abort_notified = False


def prompt_tokens(request: Any) -> int:
    return len(_token_ids(request))


def _token_ids(request: Any) -> list[int]:
    """A retracted request needs the cache of its answer too, less the token that is pending."""
    return [*request.origin_input_ids, *request.output_ids[:-1]]


def prompt_digests(request: Any) -> tuple[str, str]:
    """Of all that SGLang's radix cache tells requests apart by, and of the media."""
    import torch

    # Each server has an id of its own for an adapter.
    key = (request.extra_key or "").removesuffix(request.lora_id or "")
    parts = [ascii((request._user_cache_salt, key, request.token_type_ids)).encode()]
    parts.append(array.array("q", _token_ids(request)).tobytes())
    embeddings = [request.input_embeds]
    if overrides := request.positional_embed_overrides:
        embeddings += [overrides.embeds, overrides.positions]
    for it in embeddings:
        parts.append(b"" if it is None else torch.as_tensor(it).double().cpu().numpy().tobytes())
    items = request.multimodal_inputs.mm_items if request.multimodal_inputs else []
    return digest(*parts), digest(ascii([it.hash for it in items]).encode()) if items else ""


def bootstrap_address(request: Any) -> tuple[str, int]:
    return str(request.bootstrap_host), request.bootstrap_port


def keep_prefill_rank(request: Any, rank: int) -> None:
    """If it is retracted, this data-parallel rank computes it again."""
    request.disagg_prefill_dp_rank = rank


def progress(request: Any) -> tuple[int, int]:
    """Where the tokens end after this pass, and those whose pages the radix cache has settled."""
    return request.extend_end, request.kv.cache_protected_len


def state_rows(payloads: list[Any]) -> list[list[int]]:
    import numpy

    return [numpy.asarray(it).ravel().tolist() for it in payloads]


def asks_for_timing(request: Any) -> bool:
    custom = request.sampling_params.custom_params
    return isinstance(custom, dict) and custom.get("kvferry_timing") is True


def add_to_answer(request: Any, name: str, value: Any) -> None:
    """It appears in `meta_info`, as a list with an entry for the first token."""
    request.customized_info = (request.customized_info or {}) | {name: [value]}


class Rank:
    """The scheduler whose queue is making the manager."""

    def __init__(self, caller: FrameType, args: Any) -> None:
        import sglang
        from sglang.srt.arg_groups.model_override_base import resolved_view
        from sglang.srt.runtime_context import get_parallel

        if not sglang.__version__.startswith(TESTED_VERSION):
            text = "kvferry is tested on SGLang %sx, not %s"
            logging.getLogger("sglang.kvferry").warning(text, TESTED_VERSION, sglang.__version__)
        self._queue, self._args = caller.f_locals["self"], args
        self._scheduler = scheduler = self._queue.scheduler
        self._runner, self._model = scheduler.tp_worker.model_runner, scheduler.model_config
        self._flags, self._parallel = resolved_view(scheduler.server_args), get_parallel()
        refuse_unsupported(self._flags)
        if self._queue.metadata_buffers.bootstrap_room.device.type != "cpu":
            raise ValueError("kvferry needs the first token's metadata in host memory")

        parallel = self._parallel
        self.place = Place(parallel.attn_tp_rank, parallel.attn_tp_size, parallel.pp_size)
        self.is_prefill = self._flags.disaggregation_mode == "prefill"
        self.is_leader = parallel.attn_tp_rank == 0 and parallel.pp_rank == 0
        self.is_last_stage = parallel.pp_rank == parallel.pp_size - 1
        self.replicas, self.http_port = parallel.num_dp_ranks, self._flags.port
        whole_copy = (parallel.dp_rank or 0) if parallel.dp_size > 1 else 0
        self._replica = parallel.attn_dp_rank
        if self.replicas > parallel.attn_dp_size:
            self._replica += whole_copy * parallel.attn_dp_size
        self.number = (self._replica * parallel.pp_size + parallel.pp_rank) * self.place.degree
        self.number += self.place.rank
        tree = scheduler.tree_cache
        self.can_hold_frees = hasattr(tree, "defer_device_frees")
        # Empty for the weights that it started with, and `None` for an update without a name.
        self.weights_version: str | None = ""

    def groups(self) -> list[Group]:
        queue, model = self._queue, self._model
        total = model.get_total_num_kv_heads()
        heads = total, getattr(model.hf_text_config, "swa_num_key_value_heads", None) or total
        groups = groups_of(queue.token_to_kv_pool, heads, self.place.degree)
        if draft := queue.draft_token_to_kv_pool:
            # They come after the model's layers, as they do in a pass.
            layers = range(model.num_hidden_layers, model.num_hidden_layers + draft.layer_num)
            groups[0].buffers.extend(_attention(draft, layers, total))  # type: ignore[arg-type]
        check_covered(groups, self._args)
        return groups

    def weights(self) -> tuple[Path | None, list[Path]]:
        """The model's folder, and the files in it that were loaded. Both are empty if unknown."""
        flags, loader = self._flags, self._runner.loader
        folder = local_folder(self._model.model_path, self._model.revision, flags.download_dir)
        if not folder or flags.load_format not in _FROM_FILES or flags.custom_weight_loader:
            return None, []
        if type(loader).__name__ != "DefaultModelLoader":
            return None, []
        files = loader._prepare_weights(str(folder), None, True, verify_checksum=False)[1]
        return folder, sorted(map(Path, files))

    def facts(self) -> dict[str, Any]:
        model, flags = self._model, self._flags
        facts = config_facts(model.hf_config.to_dict(), model.context_len, "context_length")
        # On a CPU, SGLang pads sizes for its degree and notes the model's own beside them.
        for name in [it for it in facts if it.startswith("original_") and it[9:] in facts]:
            if "position" not in name:
                facts[name[9:]] = facts.pop(name)
        facts |= {name: getattr(flags, name, None) for name in _SHAPING}
        if path := flags.quantization_param_path:
            facts["quantization_param_path"] = json.loads(Path(path).read_bytes())
        return facts | {"dtype": model.dtype, "quantization": model.quantization}

    def adapter(self, request: Any) -> Adapter | None:
        if not request.lora_id:
            return None
        known = self._runner.lora_manager.lora_refs[request.lora_id]
        return Adapter(known.lora_id, known.lora_name or "", known.lora_path or "")

    def metric_labels(self) -> dict[str, Any] | None:
        if not self._flags.enable_metrics:
            return None
        ranks = {"tp_rank": self._parallel.tp_rank, "pp_rank": self._parallel.pp_rank}
        names = {"model_name": self._flags.served_model_name, "dp_rank": self._replica}
        return names | ranks | {"engine_type": self._flags.disaggregation_mode}

    def gather(self, value: Any) -> list[Any]:
        """From the tensor-parallel ranks, which must all call this."""
        return _gathered(value, self.place.degree, self._scheduler.attn_tp_cpu_group)

    def replicas_to_register(self, own: Address) -> dict[int, Workers]:
        """All ranks must call this. One of them gets the workers, by data-parallel rank."""
        world = self._parallel.world_group
        place = self._replica, self._parallel.pp_rank, self.place.rank
        found = dict(_gathered((place, own), world.world_size, world.cpu_group))
        stages, ranks = range(self.place.stages), range(self.place.degree)
        return {
            replica: tuple(tuple(found[replica, stage, rank] for rank in ranks) for stage in stages)
            for replica in {it[0] for it in found if world.rank_in_group == 0}
        }

    def bootstrap_address(self) -> tuple[str, int]:
        """A server of several nodes has its bootstrap server on the first."""
        from sglang.srt.utils.network import NetworkAddress

        flags = self._flags
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(flags.host, flags.host)
        if flags.dist_init_addr and flags.node_rank:
            host = NetworkAddress.parse(flags.dist_init_addr).resolved().host
        return host, flags.disaggregation_bootstrap_port

    def is_idle(self) -> bool:
        """With several stages or attention ranks, each turn of the loop waits for the others."""
        scheduler = self._scheduler
        if self.place.stages > 1 or self._parallel.attn_dp_size > 1:
            return False
        running = scheduler.last_batch or scheduler.chunked_req or scheduler.running_batch.reqs
        return not (running or scheduler.waiting_queue)

    def pages_of(self, request: Any, start: int, end: int) -> list[int]:
        size, scheduler = self._args.page_size, self._scheduler
        slots = scheduler.req_to_token_pool.req_to_token[request.kv.req_pool_idx, start:end:size]
        allocator = scheduler.token_to_kv_pool_allocator
        pages: list[int] = (allocator.translate_kv_indices_for_transfer(slots) // size).tolist()
        return pages

    def apply_frees(self, frees: list[Any]) -> None:
        if frees:
            self._scheduler.tree_cache.apply_deferred_frees(frees)

    def _metadata_row(self, row: int) -> Iterator[tuple[int, int]]:
        args = self._args
        for start, whole, size in zip(
            args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens, strict=True
        ):
            assert 0 <= row * size <= whole - size
            yield start + row * size, size

    def read_metadata(self, row: int) -> bytes:
        return b"".join(ctypes.string_at(*place) for place in self._metadata_row(row))

    def write_metadata(self, row: int, content: bytes) -> None:
        if len(content) != sum(self._args.aux_item_lens):
            raise ValueError("the first token's metadata has the wrong length")
        for address, size in self._metadata_row(row):
            ctypes.memmove(address, content[:size], size)
            content = content[size:]

    def install_hooks(self, endpoint: "Endpoint", turn: Callable[[], None]) -> None:
        """Only now, so that a server with another back end runs none of them."""
        queue, scheduler = self._queue, self._scheduler
        _wrap(scheduler, "record_weight_version_change", self._note_weights)
        _wrap(scheduler, "increment_scheduler_iterations", functools.partial(_then, turn))
        if not self.is_prefill:
            return _wrap(queue, "_create_receiver_and_enqueue", _bind_receiver)
        _wrap(queue, "create_sender", _bind_sender)
        _wrap(scheduler, "run_batch", functools.partial(self._run_batch, endpoint))
        # Each microbatch passes through every layer, so one pass does not make a layer final.
        if not self._flags.enable_two_batch_overlap:
            _wrap(self._runner.attn_backend, "forward", functools.partial(_attend, endpoint))
        hooks = {"checkpoint_kv_cache": _checkpoint, "release_kv_cache": _release}
        for name, hook in hooks.items():
            _replace_everywhere(f"mem_cache.common.{name}", hook)

    def _note_weights(self, original: Any, new_version: str | None) -> None:
        self.weights_version = new_version or None
        original(new_version=new_version)

    def _run_batch(self, endpoint: "Endpoint", original: Any, batch: Any, *more: Any) -> Any:
        from sglang.srt.runtime_context import get_schedule

        for sender in filter(None, map(_our_sender, batch.reqs)):
            sender.before_forward()
        result = original(batch, *more)
        stream = endpoint.gpu_stream()
        if stream and get_schedule().launches_before_result:
            stream = self._scheduler.forward_stream
        endpoint.sender.end_step(stream, None)
        return result


def _gathered(value: Any, ranks: int, group: Any) -> list[Any]:
    import torch

    values = [value] * ranks
    if ranks > 1:
        torch.distributed.all_gather_object(values, value, group=group)
    return values


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    if (original := getattr(owner, name, None)) is None:
        where = f"{type(owner).__name__}.{name}"
        raise ValueError(f"kvferry cannot hook {where}; use SGLang {TESTED_VERSION}x")
    setattr(owner, name, functools.partial(hook, original))


def _replace_everywhere(target: str, hook: Callable[..., Any]) -> None:
    """For a function that other modules have imported by name."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    # SGLang skips a target that it has patched already, and only logs a hook that fails.
    was_patched = f"sglang.srt.{target}" in HookRegistry._patched
    _hook(target, hook)
    HookRegistry.apply_hooks()
    if was_patched or f"sglang.srt.{target}" not in HookRegistry._patched:
        raise ValueError(
            f"kvferry cannot hook {target}; use SGLang {TESTED_VERSION}x, and no other plug-in that "
            "hooks it"
        )


def _then(action: Callable[[], None], original: Any) -> None:
    original()
    action()


def _our_sender(request: Any) -> Any:
    """Warm-up and health checks have senders of SGLang's own."""
    sender = request.disagg_kv_sender
    return sender if isinstance(sender, SenderAttributes) else None


def _bind_sender(original: Any, request: Any, *more: Any) -> None:
    original(request, *more)
    if sender := _our_sender(request):
        sender.bind(request)


def _bind_receiver(original: Any, request: Any, **more: Any) -> Any:
    queued = original(request, **more)
    if isinstance(queued.kv_receiver, ReceiverAttributes):
        queued.kv_receiver.bind(request)  # type: ignore[attr-defined]
    return queued


def _attend(
    endpoint: "Endpoint",
    original: Any,
    q: Any,
    k: Any,
    v: Any,
    layer: Any,
    *more: Any,
    **named: Any,
) -> Any:
    """A model may write a layer's cache before, in or after its attention, but not after the next."""
    if layer.layer_id > 0:
        endpoint.sender.layer_written(layer.layer_id - 1, endpoint.gpu_stream())
    return original(q, k, v, layer, *more, **named)


def _checkpoint(original: Any, request: Any, tree: Any) -> None:
    """This is where the radix cache swaps a request's pages for equal ones, and frees them."""
    if not ((sender := _our_sender(request)) and sender.may_lose_pages()):
        return original(request, tree)  # type: ignore[no-any-return]
    with tree.defer_device_frees([]) as frees:
        original(request, tree)
    sender.hold(frees, any(type(it).__name__.startswith("FreeDeviceKV") for it in frees))


def _release(original: Any, request: Any, *more: Any, **named: Any) -> None:
    if sender := _our_sender(request):
        sender.before_release()
    original(request, *more, **named)


def refuse_unsupported(flags: Any) -> None:
    for name, (off, what) in _REFUSED.items():
        if getattr(flags, name, off) not in (off, None):
            raise ValueError(
                f"kvferry does not support {what}: leave out --{name.replace('_', '-')}"
            )


def groups_of(pool: Any, total_heads: tuple[int, int], degree: int) -> list[Group]:
    """`total_heads` are the model's KV heads in its full layers, and in its sliding windows."""
    kind = type(pool).__name__
    if kind == "SWAKVPool":
        windowed = {layer: is_window for layer, (_, is_window) in pool.layers_mapping.items()}
        halves = (pool.full_kv_pool, False), (pool.swa_kv_pool, True)
        return [
            Group(_attention(half, [at for at in windowed if windowed[at] == it], total_heads[it]))
            for half, it in halves
        ]
    if kind == "HybridLinearKVPool":
        layers = [*pool.full_attention_layer_id_mapping]
        full = Group(_attention(pool.full_kv_pool, layers, total_heads[0]))
        return [full, Group([*_recurrent(pool.mamba_pool, degree)], paged=False)]
    layers = [*range(pool.start_layer, pool.start_layer + pool.layer_num)]
    groups = [Group(_attention(pool, layers, total_heads[0]))]
    if kind == "DSATokenToKVPool":
        index = zip(layers, pool.index_k_with_scale_buffer, strict=True)
        groups.append(Group([State(at, "index", it, True) for at, it in index if it.numel()]))
    return groups


def _attention(pool: Any, layers: Any, total_heads: int) -> list[Attention]:
    kind, dtype = type(pool).__name__, str(pool.dtype).removeprefix("torch.")
    if getattr(pool, "post_capture_active", False):
        raise ValueError("kvferry does not support SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
    if kind in ("MLATokenToKVPool", "DSATokenToKVPool") and pool.kv_scale_buffer is None:
        latents, packed = zip(layers, pool.kv_buffer, strict=True), pool.dsa_kv_cache_store_fp8
        return [Attention(at, "latent", it, dtype, 1, packed) for at, it in latents]
    if (
        kind != "MHATokenToKVPool"
        or pool.kv_cache_layout != "nhd"
        or pool.k_scale_buffer is not None
    ):
        form = f"{kind} in {dtype}, laid out as {getattr(pool, 'kv_cache_layout', 'its own')}"
        raise ValueError(f"kvferry does not know the cache {form}; use another back end")
    return [
        Attention(layer, name, tensor, dtype, total_heads)
        for name, tensors in (("k", pool.k_buffer), ("v", pool.v_buffer))
        for layer, tensor in zip(layers, tensors, strict=True)
    ]


def _recurrent(pool: Any, degree: int) -> Iterator[State]:
    seen: dict[tuple[str, int], int] = {}
    for field, tensor, axis, layer in pool._iter_transfer_state_entries():
        if not tensor[0].is_contiguous():
            raise ValueError(f"kvferry cannot move the state {field}: its values are not adjacent")
        seen[field, layer] = seen.get((field, layer), -1) + 1
        name = f"{field} {seen[field, layer]}"
        if axis is None:
            yield State(layer, name, tensor, replicated=True)
            continue
        channels, repeats = tensor.shape[1 + axis], tensor.shape[1 : 1 + axis].numel()
        # A convolution is over several projections, and only some models say where each ends.
        whole = pool.conv_shard_groups if field == "conv" else [channels * degree]
        if sum(parts := tuple(it // degree for it in whole or ())) == channels:
            yield State(layer, name, tensor, parts=parts, repeats=repeats)
        else:
            yield State(layer, name, tensor)


def check_covered(groups: list[Group], args: Any) -> None:
    """Refuses a cache of which SGLang would send any other buffer than these."""
    kinds = ["cache", *(it.value for it in args.state_types)]
    for index, addresses in enumerate([args.kv_data_ptrs, *args.state_data_ptrs]):
        ours = {it.tensor.data_ptr() for group in groups[index : index + 1] for it in group.buffers}
        if ours != set(addresses) - {0} or index >= len(groups):
            raise ValueError(
                f"kvferry cannot move this model's {kinds[index]}; use another back end"
            )
