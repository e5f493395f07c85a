"""The back end's own classes around SGLang's real pools, with no scheduler and no model."""

import ctypes
import random
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy
import torch
from kvferry._serving.workers import Place
from kvferry.sglang import _bootstrap, _internals
from kvferry.sglang._manager import Manager
from kvferry.sglang._receiver import Receiver
from kvferry.sglang._sender import Sender
from processes import eventually, free_port
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.utils import MetadataBuffers

KV_HEADS, FIRST_TOKEN = 2, 77


class Rank(_internals.Rank):
    def __init__(self, pool: Any, args: Any, place: Place) -> None:
        self._pool, self._args, self.place = pool, args, place
        self.is_prefill, self.is_leader, self.is_last_stage = False, False, True
        self.number, self.can_hold_frees, self.weights_version = 0, True, ""

    def groups(self) -> Any:
        return _internals.groups_of(self._pool, (KV_HEADS, KV_HEADS), self.place.degree)

    def pages_of(self, request: Any, start: int, end: int) -> list[int]:
        return list(request.pages)

    def install_hooks(self, endpoint: Any, turn: Callable[[], None]) -> None:
        self.turn = turn

    def __getattribute__(self, name: str) -> Any:
        answers: dict[str, Any] = {
            "weights": (None, []),
            "metric_labels": None,
            "gather": [],
            "is_idle": False,
        }
        return (lambda *_: answers[name]) if name in answers else super().__getattribute__(name)


def server(pools: Sequence[Any]) -> list[Any]:
    """A manager for each tensor-parallel rank. It takes its settings from the environment."""
    managers = []
    for index, pool in enumerate(pools):
        metadata = MetadataBuffers(4, 16, torch.float32, 0)
        names = "aux_data_ptrs", "aux_data_lens", "aux_item_lens"
        args = SimpleNamespace(**dict(zip(names, metadata.get_buf_infos(), strict=True)))
        args.page_size, args.metadata = pool.page_size, metadata
        rank = Rank(pool, args, Place(index, len(pools), 1))
        with mock.patch.object(_internals, "Rank", lambda *_, rank=rank: rank):
            managers.append(Manager(args, None, None))
    return managers


def hand_over(
    prefill: list[Any],
    decode: list[Any],
    tokens: int,
    sent: Sequence[list[int]],
    wanted: Sequence[list[int]],
    prefix: int = 0,
) -> list[Any]:
    """`sent` and `wanted` are the pages of the cache and of each state. Returns the receivers."""
    port, room = free_port(), random.getrandbits(63)
    bootstrap = _bootstrap.BootstrapServer("127.0.0.1", port)
    workers = (tuple(it.endpoint.address for it in prefill),)
    _bootstrap.register("127.0.0.1", port, 0, 1, workers, 1, prefill[0].settings.secret)
    absent = "extra_key lora_id _user_cache_salt token_type_ids input_embeds multimodal_inputs"
    request = SimpleNamespace(
        **dict.fromkeys([*absent.split(), "positional_embed_overrides"]),
        rid=str(room),
        origin_input_ids=[1] * tokens,
        output_ids=[],
        pages=sent[0],
        bootstrap_host="localhost",
        bootstrap_port=port,
    )
    senders, receivers = (
        [Sender(it, "", room) for it in prefill],
        [Receiver(it, "", room) for it in decode],
    )
    everyone: list[Any] = [*senders, *receivers]

    def wait_for(handovers: list[Any], state: int) -> None:
        def reached() -> bool:
            for manager in prefill + decode:
                manager.rank.turn()
            for failed in (it for it in handovers if it.poll() == KVPoll.Failed):
                failed.failure_exception()
            return all(it.poll() == state for it in handovers)

        eventually(f"the state {state}", reached, 30, pause=0.001)

    try:
        for handover in everyone:
            handover.bind(request)
        wait_for(receivers, KVPoll.WaitingForInput)
        for receiver in receivers:
            receiver.send_metadata(numpy.array(wanted[0]), 2, wanted[1:], prefix)
        wait_for(senders, KVPoll.WaitingForInput)
        for sender in senders:
            sender.init(len(sent[0]), 1)
            sender.kv_mgr.kv_args.metadata.output_ids[1, 0] = FIRST_TOKEN
            sender.send(None, sent[1:])
        wait_for(everyone, KVPoll.Success)
    finally:
        bootstrap.close()
    assert all(
        it.kv_args.metadata.output_ids[:, 0].tolist() == [0, 0, FIRST_TOKEN, 0] for it in decode
    )
    return receivers


class OnGpu:
    """A copy of a tensor in the memory of the CUDA driver, for a torch that has no CUDA."""

    _kept: list[Any] = []  # noqa: RUF012

    def __init__(self, tensor: Any) -> None:
        self.tensor, self._cuda = tensor, ctypes.CDLL("libcuda.so")
        context, self._address = ctypes.c_void_p(), ctypes.c_uint64()
        self._host = ctypes.c_void_p(tensor.data_ptr())
        self._size = ctypes.c_size_t(tensor.nbytes)
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxPushCurrent_v2", context)
        self._call("cuMemAlloc_v2", ctypes.byref(self._address), self._size)
        self._copy(self._address, self._host)

    def _call(self, name: str, *arguments: Any) -> None:
        assert getattr(self._cuda, name)(*arguments) == 0, name

    def _copy(self, to: Any, source: Any) -> None:
        stream = ctypes.c_void_p()
        self._call("cuStreamCreateWithPriority", ctypes.byref(stream), 1, 0)
        self._call("cuMemcpyAsync", to, source, self._size, stream)
        self._call("cuStreamSynchronize", stream)

    def copy_back(self) -> None:
        self._copy(self._host, self._address)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0

    def __dlpack__(self, **_: Any) -> Any:
        """A `DLManagedTensorVersioned` of bytes, in words: with no owner, deleter or strides."""
        shape = ctypes.c_int64(self._size.value)
        one_axis_of_bytes = 1 | 1 << 32 | 8 << 40 | 1 << 48
        fields = 1, 0, 0, 0, self._address.value, 2, one_axis_of_bytes, ctypes.addressof(shape)
        words = (ctypes.c_uint64 * 10)(*fields)
        self._kept += [shape, words]
        make = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        return make(("PyCapsule_New", ctypes.pythonapi))(words, b"dltensor_versioned", None)
