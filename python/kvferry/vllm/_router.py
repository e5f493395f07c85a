"""`kv_transfer_params`, as vLLM's routers pass them on."""

import json
from typing import Any

from .._serving.settings import Settings
from .._serving.tickets import request_key
from .._serving.transfer_params import TransferParams


def to_router(
    params: TransferParams, engine_id: str, request_id: str, secret: str | None
) -> dict[str, Any]:
    own, first = params.to_json(secret), params.workers[0][0]
    fields = {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": engine_id,
        "remote_request_id": request_id,
        "remote_host": first.host,
        "remote_port": first.port,
        "remote_num_tokens": own.pop("tokens"),
        "tp_size": len(params.workers[0]),
        "kvferry": own,
    }
    if not params.streamed:
        return fields
    # `transfer_mode: push` makes vllm-router send later requests to both servers at once. It then
    # passes on only the engine's id, host and port, so the id has to say all that decode must know.
    server = json.dumps({"kvferry": params.server_json(secret)}, separators=(",", ":"))
    return fields | {"transfer_mode": "push", "remote_engine_id": server}


def from_router(
    fields: dict[str, Any], http_request_id: str | None, settings: Settings, by_prompt: bool = False
) -> TransferParams:
    """Raises `ValueError`, also if they name another HTTP request than the one that is given.

    With `by_prompt`, that id stands for the router's, which the prefill server does not know.
    """
    own = None
    match fields:
        case {"kvferry": dict(answer)}:
            own = answer | {"tokens": fields.get("remote_num_tokens")}
        case {"remote_engine_id": str(server), "remote_request_id": str(named)}:
            named = http_request_id if by_prompt and http_request_id else named
            # The router's id is all that ties the two servers' requests together.
            if http_request_id not in (None, named):
                raise ValueError("they do not name this request")
            try:
                own = json.loads(server)["kvferry"] | {"key": request_key(named, settings.secret)}
            except (ValueError, TypeError, KeyError, RecursionError):
                own = None
    return TransferParams.from_json(own, settings)
