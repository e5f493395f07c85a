"""The connector's settings, from the environment."""

import json
import os

from .._serving.settings import Settings

VARIABLE = "KVFERRY_SETTINGS"
# SGLang's router always asks both servers at once, and its decode server cannot compute a prompt.
DEFAULTS = {"stream": True, "announce_s": 300, "local_prefill_tokens": 0}


def read_settings() -> Settings:
    try:
        given = json.loads(os.environ.get(VARIABLE, "").strip() or "{}")
    except ValueError as error:
        raise ValueError(f"{VARIABLE} is not JSON ({error}); write it as {_EXAMPLE}") from None
    if type(given) is not dict:
        raise ValueError(f"{VARIABLE} must be a JSON object, such as {_EXAMPLE}")
    if given.get("local_prefill_tokens"):
        raise ValueError("SGLang's decode server computes no prompt; remove local_prefill_tokens")
    return Settings.of(DEFAULTS | given)


_EXAMPLE = '{"codec": "int8"}'
