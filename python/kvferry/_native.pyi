from collections.abc import Coroutine, Generator, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, final, overload

from typing_extensions import disjoint_base

from ._transforms import TorchTransforms

__all__ = [
    "PROTOCOL_VERSION",
    "VERSION",
    "Claim",
    "Codebook",
    "Codec",
    "Engine",
    "Layout",
    "Notice",
    "Offer",
    "Pages",
    "Peer",
    "Pool",
    "RawQueue",
    "Receipt",
    "Region",
    "Stream",
    "StreamState",
    "Transfer",
    "calibrate",
    "emit",
    "fingerprint",
    "gather",
    "handoff",
    "main",
    "profile",
    "sparse",
]

PROTOCOL_VERSION: int
VERSION: str

_Path: TypeAlias = str | PathLike[str]
_Content: TypeAlias = Literal[
    "unknown",
    "exact",
    "fp8",
    "packed",
    "keys",
    "values",
    "keys_and_values",
    "key_columns",
    "keys_f16",
    "values_f16",
    "keys_and_values_f16",
    "key_columns_f16",
    "keys_f32",
    "values_f32",
    "keys_and_values_f32",
    "key_columns_f32",
]
_Release: TypeAlias = Literal["delivered", "cancelled", "expired", "peer_lost", "withdrawn"]

class _Buffer(Protocol):
    def __dlpack__(self) -> Any: ...

class _CudaStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...

@final
class Pool:
    """Host or CUDA memory that holds a cache. It stays alive while the engine may touch it."""

    def __new__(cls, buffer: _Buffer) -> Pool:
        """Registers a dense, writable DLPack buffer without a copy."""
    @staticmethod
    def shared(size: int) -> Pool:
        """Zeroed memory that peers on this host can map. `numpy.asarray(pool)` views it."""
    @property
    def size(self) -> int: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...

@final
class Region:
    """One paged tensor: a cell of `cell_bytes` for each page, head and token. All is in bytes."""

    def __new__(
        cls,
        layer: int,
        name: str,
        cell_bytes: int,
        *,
        pool: int = 0,
        offset: int = 0,
        pages: int = 1,
        page_stride: int = 0,
        page_tokens: int = 1,
        token_stride: int = 0,
        heads: range | None = None,
        total_heads: int | None = None,
        head_stride: int = 0,
        group: int = 0,
        content: _Content = "unknown",
    ) -> Region: ...

@final
class Layout:
    """All regions of one engine's cache. Peers must agree on `model` and `dtype`."""

    def __new__(cls, model: str, dtype: str, regions: Sequence[Region]) -> Layout: ...
    @staticmethod
    def paged(
        model: str,
        dtype: str,
        *,
        layers: int,
        kv_heads: int,
        head_bytes: int,
        pages: int,
        page_tokens: int = 16,
        heads: range | None = None,
        tokens_first: bool = False,
    ) -> Layout:
        """A dense `[layers, 2, pages, heads, tokens, head]`, or with tokens before heads."""
    def pool_bytes(self, pool: int = 0) -> int: ...
    def check_codec(self, codec: Codec | str) -> None:
        """Raises `ValueError` unless the codec can act on this whole cache."""

@final
class Pages:
    """Pages that hold consecutive tokens of a request; by default full ones, from its start."""

    def __new__(
        cls,
        ids: Sequence[int],
        *,
        group: int = 0,
        tokens: range | None = None,
        written: int | None = None,
    ) -> Pages: ...

@final
class Codec:
    """One of those in docs/codecs.md, by name. `guided` takes the file of an attention profile.

    `calibrated` uses the engine's codebook.
    """

    def __new__(cls, name: str, *, profile: _Path | None = None) -> Codec: ...
    @property
    def name(self) -> str: ...
    @property
    def exact(self) -> bool: ...
    @property
    def weights(self) -> str | None:
        """The fingerprint of the weights that were profiled, if the profile has one."""

@final
class Codebook:
    """What `kvferry calibrate` has fitted to a model. Both engines need the same one."""

    def __new__(cls, path: _Path) -> Codebook: ...
    @property
    def id(self) -> str: ...
    @property
    def weights(self) -> str:
        """The fingerprint of the weights that it was fitted to."""

@final
class Engine:
    """Offers pages to peers and pulls pages from them. Times are in seconds."""

    def __new__(
        cls,
        layout: Layout,
        pools: Sequence[Pool | _Buffer],
        *,
        listen: str | None = None,
        secret: str | bytes | None = None,
        allow_unauthenticated: bool = False,
        tls: tuple[bytes, bytes, bytes] | None = None,
        same_host: bool = True,
        ucx: Literal["auto", "never", "always"] = "auto",
        threads: int | None = None,
        connections: int | None = None,
        lease: float | None = None,
        connect_timeout: float | None = None,
        peer_timeout: float | None = None,
        max_requests: int | None = None,
        congestion_control: str | None = None,
        codebook: Codebook | None = None,
        transforms: type[TorchTransforms] | None = None,
    ) -> Engine:
        """`tls` is the certificate chain, its key and the peers' authority, as PEM."""
    @property
    def address(self) -> str: ...
    @property
    def id(self) -> str: ...
    def connect(self, address: str) -> Peer: ...
    def peers(self) -> list[Peer]:
        """The peers that are connected now, whichever side began, oldest first."""
    def offer(
        self,
        pages: Pages | Sequence[Pages],
        *,
        ticket: str | None = None,
        layer_by_layer: bool = False,
        push_to: Peer | None = None,
        stream: _CudaStream | None = None,
    ) -> Offer:
        """With `stream`, no page is read until the work queued on it so far has ended."""
    def open_stream(self, *, ticket: str | None = None) -> Stream: ...
    def mark_ready(
        self, offers: Sequence[Offer], layer: int, *, stream: _CudaStream | None = None
    ) -> None:
        """`Offer.mark_ready` for all the offers and streams of a step, with one event on the GPU."""
    def next_notice(self, timeout: float | None = None) -> Notice | None: ...
    def next_message(self, timeout: float | None = None) -> tuple[Peer, bytes] | None: ...
    def metrics(self) -> str: ...
    def close(self) -> None: ...
    def __enter__(self) -> Engine: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Notice:
    """A peer's word that it has pushed an offer to this engine."""

    @property
    def peer(self) -> Peer: ...
    @property
    def ticket(self) -> str: ...
    @property
    def tokens(self) -> list[tuple[int, int, int]]:
        """Each offered range, as its group, its start and its end."""

@final
class Peer:
    @property
    def id(self) -> str: ...
    @property
    def address(self) -> str: ...
    @property
    def transport(self) -> str: ...
    @property
    def encrypted(self) -> bool: ...
    @property
    def needs_checksum(self) -> bool:
        """Whether pulls cross a network with nothing but TCP's 16-bit checksum."""
    @property
    def connected(self) -> bool: ...
    def pull(
        self,
        ticket: str,
        pages: Pages | Sequence[Pages],
        *,
        codec: Codec | str | None = None,
        checksum: bool = False,
        timeout: float | None = None,
        stall_timeout: float | None = None,
        prompt_tokens: int | None = None,
    ) -> Transfer:
        """Returns at once. `timeout` limits its whole time, and `stall_timeout` any time without
        progress. With neither, it fails after a minute without progress.

        `prompt_tokens` tells the calibrated codec where the prompt ends, if this pull ends sooner.
        """
    def claim(self, ticket: str, *, readers: int = 1, wait_for_offer: bool = False) -> Claim: ...
    def send_message(self, message: bytes) -> None:
        """Sends up to 1 MiB to the peer's `next_message`, in order. Returns at once."""
    def close(self) -> None: ...

@disjoint_base
class Offer:
    """Pages on lease. Keep it: dropping it withdraws the offer."""

    @property
    def ticket(self) -> str: ...
    def mark_ready(self, layer: int, *, stream: _CudaStream | None = None) -> None: ...
    def withdraw(self) -> None: ...
    def wait(self, timeout: float | None = None) -> _Release | None:
        """Why the pages are free again, or `None` if they are not yet."""
    def __await__(self) -> Generator[Any, None, _Release]:
        """Like `wait`. If it is cancelled, it withdraws the offer and waits for the release."""

@final
class Stream(Offer):
    """An offer that grows. Its lease starts when it is finished, and only then do pulls succeed."""

    def add(self, pages: Pages | Sequence[Pages]) -> None:
        """Adds pages for later tokens. None of their layers is ready until it is marked."""
    def finish(self, *, stream: _CudaStream | None = None) -> None:
        """There will be no more pages, and all are ready, or will be after the work on `stream`."""
    def abort(self) -> None: ...
    def restart(self) -> None:
        """Takes all pages back, and returns once they may be reused. Its pulls begin again."""

@final
class StreamState:
    @property
    def tokens(self) -> int:
        """Where the tokens end that have been added."""
    @property
    def ready_layers(self) -> int:
        """The layers below this one are ready for all of those."""
    @property
    def ready_tokens(self) -> int:
        """Where the tokens end that are ready in every layer."""
    @property
    def finished(self) -> bool: ...
    def __eq__(self, other: object, /) -> bool: ...

@final
class Claim:
    """Keeps an offer alive until `gather` pulls it, or it is released or dropped."""

    def release(self) -> None: ...
    def decline(self) -> None:
        """Like `release`, but it counts as one of the offer's readers even if that comes later."""

def gather(
    claims: Sequence[Claim],
    pages: Pages | Sequence[Pages],
    *,
    codec: Codec | str | None = None,
    checksum: bool = False,
    timeout: float | None = None,
    stall_timeout: float | None = None,
    prompt_tokens: int | None = None,
) -> Transfer:
    """Fills the pages from one or more senders, which may hold different heads or layers."""

@final
class Transfer:
    """A pull in progress. Keep it: dropping it cancels the pull."""

    @overload
    def wait(self, timeout: None = None) -> Receipt: ...
    @overload
    def wait(self, timeout: float) -> Receipt | None:
        """Once this has returned a receipt or raised a `TransferError`, nothing writes."""
    def wait_for_layer(self, layer: int) -> None:
        """Returns once the layers up to `layer` are as right as those of a finished pull."""
    def __await__(self) -> Generator[Any, None, Receipt]:
        """Like `wait`. If it is cancelled, it cancels the pull and waits until nothing writes."""
    def layer(self, layer: int) -> Coroutine[Any, Any, None]:
        """Like `wait_for_layer`, to await. Cancelling it cancels the pull in the same way."""
    def cancel(self) -> None: ...

@final
class Receipt:
    @property
    def bytes(self) -> int: ...
    @property
    def wire_bytes(self) -> int: ...
    @property
    def queue_s(self) -> float: ...
    @property
    def wire_s(self) -> float: ...
    @property
    def completion_s(self) -> float: ...
    @property
    def streaming_s(self) -> float:
        """From the call until the stream was finished. It overlaps the three phases."""
    @property
    def send_started_unix(self) -> float: ...

# What follows is internal.

@final
class RawQueue:
    def __new__(cls) -> RawQueue: ...
    def fileno(self) -> int: ...
    def watch(self, request: Transfer | Offer | Claim, id: int, layer: int | None) -> None: ...
    def wait(
        self, timeout: float | None
    ) -> list[tuple[int, StreamState | None, BaseException | None]]: ...

# A result as JSON, with any failure to write it.
_Written: TypeAlias = tuple[str, OSError | None]

def profile(
    runner: Any,
    text: str | Sequence[int],
    ctx: int,
    queries: int,
    out: _Path | None,
    rows: _Path | None,
) -> _Written: ...
def sparse(runner: Any, options: dict[str, Any], out: _Path | None) -> _Written: ...
def handoff(runner: Any, options: dict[str, Any], out: _Path | None) -> _Written: ...
def calibrate(
    runner: Any, texts: Sequence[str], max_kl: float | None, tensor_parallel: int, out: _Path
) -> _Written: ...
def emit(number: int, tensors: Sequence[bytes]) -> bytes | None: ...
def fingerprint(files: Sequence[_Path], like: str = "") -> str: ...
def main(launcher: Sequence[str], args: Sequence[str]) -> int: ...
