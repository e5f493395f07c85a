"""A connector's settings."""

import functools
import ipaddress
import os
import socket
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .. import Codebook, Codec, Engine, Layout, Pool, TorchTransforms
from .._native import PROTOCOL_VERSION, VERSION, fingerprint
from .workers import Address

SECRET_VARIABLE = "KVFERRY_SECRET"
MIN_SECRET_BYTES = 16
LOOPBACK = ("127.0.0.0/8", "::1")
LEAST = {
    "local_prefill_tokens": 0,
    "lease_s": 0.01,
    "timeout_s": 0.001,
    "announce_s": 0.01,
    "peer_timeout_s": 0.1,
}
# Every request in a server's queue holds streams or claims.
MAX_REQUESTS = 1 << 17
MAX_PEM_BYTES = 1 << 20


@dataclass(frozen=True)
class Settings:
    """See docs/serving.md."""

    host: str = "127.0.0.1"
    port: int = 0
    allow_unauthenticated: bool = False
    prefill_networks: list = field(default_factory=list)  # type: ignore[type-arg]
    model_id: str = ""
    lease_s: float = 30
    timeout_s: float = 60
    codec: str = "raw"
    profile: str = ""
    codebook: str = ""
    transforms: str = "auto"
    # By default where TCP's own checksum is all that guards a load.
    checksum: bool | None = None
    same_host: bool = True
    ucx: str = "auto"
    threads: int = 0
    timings_file: str = ""
    stream: bool = False
    local_prefill_tokens: int = 64
    announce_s: float = 3
    peer_timeout_s: float = 10
    tls_cert: str = ""
    tls_key: str = ""
    tls_ca: str = ""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        """Raises `ValueError`, with one line, for whatever would be ignored or fail later."""
        kinds = typing.get_type_hints(cls)
        for name, value in given.items():
            if name not in kinds:
                raise ValueError(f"kvferry has no setting {name!r}; it has {', '.join(kinds)}")
            allowed = (float, int) if kinds[name] is float else typing.get_args(kinds[name])
            allowed = allowed or (kinds[name],)
            if type(value) not in allowed:
                raise ValueError(f"kvferry's {name} must be a {allowed[0].__name__}: {value!r}")
        settings = cls(**given)
        for name, least in LEAST.items():
            if not getattr(settings, name) >= least:
                raise ValueError(f"kvferry's {name} must be at least {least}")
        if not (0 <= settings.port < 65536 and 0 <= settings.threads <= 64):
            raise ValueError("kvferry's port must be 0 to 65535, and its threads 0 to 64")
        if settings.secret and len(os.fsencode(settings.secret)) < MIN_SECRET_BYTES:
            raise ValueError(
                f"{SECRET_VARIABLE} must have at least {MIN_SECRET_BYTES} bytes; make one with "
                "`openssl rand -hex 32`"
            )
        if settings.ucx not in ("auto", "never", "always"):
            raise ValueError("kvferry's ucx must be auto, never or always")
        if settings.transforms not in ("auto", "torch", "native"):
            raise ValueError("kvferry's transforms must be auto, torch or native")
        if settings.ucx == "always" and settings.tls_cert:
            raise ValueError("kvferry cannot use TLS on ucx; set ucx to auto")
        try:
            settings._check_places()
        except (OSError, TypeError) as error:
            raise ValueError(f"kvferry cannot use its settings: {error}") from None
        return settings

    def _check_places(self) -> None:
        if self.make_codec().name == "calibrated" and not self.codebook:
            raise ValueError("kvferry's calibrated codec needs a codebook, on both servers")
        if self.codebook:
            Codebook(self.codebook)
        self.tls()
        self.may_dial("127.0.0.1", proved=False)
        if self.timings_file:
            open(self.timings_file, "a").close()
        try:
            own = None if self.host == "auto" else ipaddress.ip_network(self.host, strict=False)
        except ValueError:
            raise ValueError("kvferry's host must be an IP address, a network or auto") from None
        if own and own.network_address.is_unspecified:
            raise ValueError("kvferry's host must be the address at which decode servers reach it")
        if not (self.guarded or (own and own.is_loopback)):
            raise ValueError(
                f"kvferry's host lets other hosts in; set {SECRET_VARIABLE}, the three tls_ "
                "settings, or allow_unauthenticated"
            )

    def listen_address(self, worker: int, default: Callable[[], str]) -> Address:
        """For the worker with this number in its server. `default` finds its host if that is auto."""
        return Address(self._own_host(default), self.port and self.port + worker, "")

    def _own_host(self, default: Callable[[], str]) -> str:
        if "/" not in self.host:
            return default() if self.host == "auto" else self.host
        network = ipaddress.ip_network(self.host, strict=False)
        family = socket.AF_INET if network.version == 4 else socket.AF_INET6
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            # This sends nothing, and shows which address the route starts from.
            routed = probe.connect_ex((str(next(iter(network.hosts()))), 9)) == 0
            own: str = probe.getsockname()[0]
        if not (routed and ipaddress.ip_address(own) in network):
            raise ValueError(f"this host has no address in {network}; correct kvferry's host")
        return own

    def tls(self) -> tuple[bytes, bytes, bytes] | None:
        paths = self.tls_cert, self.tls_key, self.tls_ca
        if any(paths) != all(paths):
            raise ValueError("kvferry's TLS needs all of tls_cert, tls_key and tls_ca")
        if not self.tls_cert:
            return None
        chain, key, authority = map(_read_pem, paths)
        return chain, key, authority

    def start_engine(self, layout: Layout, pools: list[Pool | Any], listen: str) -> Engine:
        in_torch = self.transforms == "torch"
        ucx: Any = self.ucx
        return Engine(
            layout,
            pools,
            listen=listen,
            secret=self.secret,
            allow_unauthenticated=self.allow_unauthenticated,
            tls=self.tls(),
            same_host=self.same_host,
            ucx=ucx,
            threads=self.threads or None,
            connections=self.threads or None,
            lease=self.lease_s,
            peer_timeout=self.peer_timeout_s,
            max_requests=MAX_REQUESTS,
            codebook=self._codebook,
            transforms=TorchTransforms if in_torch and self.codebook else None,
        )

    @functools.cached_property
    def _codebook(self) -> Codebook | None:
        return Codebook(self.codebook) if self.codebook else None

    def shown(self) -> dict[str, str]:
        """What `kvferry doctor` compares between two servers."""
        flags = {"stream": self.stream, "secret": self.secret, "tls": self.tls_cert}
        return {name: str(bool(it)).lower() for name, it in flags.items()} | {
            "version": VERSION,
            "protocol": str(PROTOCOL_VERSION),
            "codec": self.make_codec().name,
            "codebook": self._codebook.id if self._codebook else "",
            "model_id": quote(self.model_id),
            "local_prefill_tokens": str(self.local_prefill_tokens),
        }

    def check_weights(self, files: list[Path]) -> None:
        """Refuses a profile or a codebook that is not known to be of the weights in these files."""
        for kind, made in ("profile", self.make_codec()), ("codebook", self._codebook):
            if not (made and (path := getattr(self, kind))):
                continue
            if made.weights and files:
                if (ours := fingerprint(files, like=made.weights)) != made.weights:
                    raise ValueError(
                        f"kvferry's {kind} {path} is for other weights ({made.weights}) than this "
                        f"model's ({ours}); make one for this model"
                    )
            elif not self.model_id:
                raise ValueError(
                    f"kvferry's {kind} {path} names no weights; make it again from this model's "
                    "files, or set model_id on both servers to take it as it is"
                )

    def make_codec(self) -> Codec:
        return Codec(self.codec, profile=self.profile or None)

    @property
    def secret(self) -> str | None:
        """Never a setting, since frameworks log those."""
        return os.environ.get(SECRET_VARIABLE, "").strip() or None

    @property
    def guarded(self) -> bool:
        return bool(self.secret or self.tls_cert or self.allow_unauthenticated)

    def may_dial(self, host: str, proved: bool) -> bool:
        """Whether a request may send this server there for its pages.

        `proved` says that a server which holds the secret has named the address.
        """
        address = ipaddress.ip_address(host)
        if self.secret and not self.prefill_networks:
            return proved
        networks = [ipaddress.ip_network(it, False) for it in self.prefill_networks or LOOPBACK]
        return any(address in network for network in networks)


def _read_pem(path: str) -> bytes:
    with open(path, "rb") as file:
        if len(content := file.read(MAX_PEM_BYTES + 1)) > MAX_PEM_BYTES:
            raise ValueError(f"{path} is over 1 MiB, so it is no PEM file for kvferry's TLS")
    return content
