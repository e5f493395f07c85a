"""Where a request's cache came from. Each request of a decode server has one outcome."""

from .. import _errors

_BY_ERROR: dict[type, str] = {
    _errors.Mismatch: "mismatch",
    _errors.Unauthorized: "unauthorized",
    _errors.ConnectFailed: "unreachable",
    _errors.PeerLost: "peer_lost",
    _errors.Refused: "refused",
    _errors.LeaseExpired: "lease_expired",
    _errors.DeadlineExceeded: "timeout",
    _errors.ChecksumMismatch: "checksum",
}
FAULTS = (
    *_BY_ERROR.values(),
    "no_parameters",
    "bad_parameters",
    "other_prompt",
    "not_announced",
    "other",
)
# Each with its reasons. docs/monitoring.md explains them.
OUTCOMES = {
    "loaded": ("",),
    "local": ("short", "cached", "sample", "prompt_logprobs", "asked"),
    "fell_back": FAULTS,
    "failed": FAULTS,
    "aborted": ("",),
}
WHY_TWICE = ("fell_back", "prompt_logprobs", "not_pulled")


class Fault(ValueError):
    """A failure that is not the engine's."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def reason_for(error: BaseException) -> str:
    return error.reason if isinstance(error, Fault) else _BY_ERROR.get(type(error), "other")
