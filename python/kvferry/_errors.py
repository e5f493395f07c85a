"""What the engine raises. An argument that makes no sense is a `ValueError`."""


class TransferError(Exception):
    """A call or a request failed. The message names the cause."""


class ConnectFailed(TransferError):
    """One of a peer's connections could not be set up."""


class Unauthorized(TransferError):
    """The peers do not hold the same secret."""


class Mismatch(TransferError):
    """The peers hold different caches, or speak different protocol versions."""


class PeerLost(TransferError):
    """The peer died or closed the link. Connect again."""


class Refused(TransferError):
    """The peer has no such offer, withdrew it, or did not offer those tokens."""


class LeaseExpired(TransferError):
    """The offer's lease ran out, so its pages may have been reused."""


class Cancelled(TransferError):
    """The request was cancelled on this side."""


class DeadlineExceeded(TransferError):
    """The request did not end in time."""


class ChecksumMismatch(TransferError):
    """The bytes that landed are not those that were sent."""


class Busy(TransferError):
    """Too many requests are open, here or at the peer."""
