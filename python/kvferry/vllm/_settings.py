"""The connector's `kv_connector_extra_config`."""

import ipaddress
import os
import typing
from dataclasses import dataclass, field
from typing import Any

from .. import Codec

SECRET_VARIABLE = "KVFERRY_SECRET"
LOOPBACK = ("127.0.0.0/8", "::1")


@dataclass(frozen=True)
class Settings:
    """See docs/vllm.md."""

    host: str = "127.0.0.1"
    port: int = 0
    allow_unauthenticated: bool = False
    prefill_networks: list = field(default_factory=list)  # type: ignore[type-arg]
    model_id: str = ""
    lease_s: float = 30
    timeout_s: float = 60
    codec: str = "raw"
    profile: str = ""
    checksum: bool = False
    same_host: bool = True
    ucx: str = "auto"
    threads: int = 0
    timings_file: str = ""

    @classmethod
    def of(cls, vllm_config: Any) -> "Settings":
        """Refuses unknown names and wrong types, which would otherwise be ignored."""
        given = dict(vllm_config.kv_transfer_config.kv_connector_extra_config or {})
        kinds = typing.get_type_hints(cls)
        for name, value in given.items():
            if name not in kinds:
                raise ValueError(f"kvferry has no setting {name!r}; it has {', '.join(kinds)}")
            if type(value) not in ((int, float) if kinds[name] is float else (kinds[name],)):
                raise ValueError(f"kvferry's {name} must be a {kinds[name].__name__}: {value!r}")
        parallel = vllm_config.parallel_config
        if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
            raise ValueError("kvferry does not support context parallelism")
        if vllm_config.model_config.is_encoder_decoder:
            raise ValueError("kvferry does not support encoder-decoder models")
        settings = cls(**given)
        if ipaddress.ip_address(settings.host).is_unspecified:
            raise ValueError("kvferry's host must be the address at which decode servers reach it")
        if not settings.timeout_s > 0:
            raise ValueError("kvferry's timeout_s must be above 0")
        settings.make_codec()
        settings.may_dial(settings.host)
        return settings

    def make_codec(self) -> Codec:
        return Codec(self.codec, profile=self.profile or None)

    @property
    def secret(self) -> str | None:
        """Never a setting, since vLLM logs those."""
        return os.environ.get(SECRET_VARIABLE, "").strip() or None

    def may_dial(self, host: str) -> bool:
        """Whether a request may send this server there for its pages."""
        guarded = self.secret is not None or self.allow_unauthenticated
        networks = self.prefill_networks or (("0.0.0.0/0", "::/0") if guarded else LOOPBACK)
        parsed = [ipaddress.ip_network(network, strict=False) for network in networks]
        return any(ipaddress.ip_address(host) in network for network in parsed)
