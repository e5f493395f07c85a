"""Shows what a model's KV cache holds and moves it at wire speed.

The vLLM connector is in `kvferry.vllm`.
"""

from . import _native
from ._completions import Completion, CompletionQueue
from ._errors import (
    Busy,
    Cancelled,
    ChecksumMismatch,
    ConnectFailed,
    DeadlineExceeded,
    LeaseExpired,
    Mismatch,
    PeerLost,
    Refused,
    TransferError,
    Unauthorized,
)
from ._native import (
    Claim,
    Codebook,
    Codec,
    Engine,
    Layout,
    Notice,
    Offer,
    Pages,
    Peer,
    Pool,
    Receipt,
    Region,
    Stream,
    StreamState,
    Transfer,
    gather,
)
from ._studies import calibrate, handoff, profile, sparse
from ._transforms import TorchTransforms

__version__ = _native.VERSION
__all__ = [
    "Busy",
    "Cancelled",
    "ChecksumMismatch",
    "Claim",
    "Codebook",
    "Codec",
    "Completion",
    "CompletionQueue",
    "ConnectFailed",
    "DeadlineExceeded",
    "Engine",
    "Layout",
    "LeaseExpired",
    "Mismatch",
    "Notice",
    "Offer",
    "Pages",
    "Peer",
    "PeerLost",
    "Pool",
    "Receipt",
    "Refused",
    "Region",
    "Stream",
    "StreamState",
    "TorchTransforms",
    "Transfer",
    "TransferError",
    "Unauthorized",
    "calibrate",
    "gather",
    "handoff",
    "profile",
    "sparse",
]
