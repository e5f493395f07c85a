"""The transfer back end for SGLang. Choose it with `--disaggregation-transfer-backend kvferry`.

SGLang calls `register` in each of its processes, whichever back end it is given.
"""

from typing import Any

from . import _internals


def register() -> None:
    _internals.register_back_end(_class_for, _check_settings)


def _class_for(role: str) -> Any:
    from ._bootstrap import BootstrapServer
    from ._manager import Manager
    from ._receiver import Receiver
    from ._sender import Sender

    classes = {"manager": Manager, "sender": Sender, "receiver": Receiver}
    return {**classes, "bootstrap_server": BootstrapServer, "kvargs": _internals.args_class()}[role]


def _check_settings() -> None:
    """SGLang resolves its flags long before it loads the model, so wrong settings end it here."""
    from ._settings import read_settings

    try:
        read_settings()
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
