"""How a decode server finds a prefill server's workers: one document on its bootstrap port."""

import contextlib
import hmac
import http.client
import json
import socket
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .._serving.links import Links
from .._serving.outcomes import Fault
from .._serving.settings import Settings
from .._serving.tickets import derive
from .._serving.transfer_params import TransferParams
from .._serving.workers import Workers, whole
from ._settings import read_settings

PATH = "/kvferry"
MAX_BYTES = 1 << 20
HTTP_TIMEOUT_S = 5
# The bootstrap server starts in another process, perhaps after the workers.
REGISTER_S = 120


@dataclass(frozen=True)
class PrefillServer:
    host: str
    http_port: int
    # By data-parallel rank.
    replicas: list[Workers]


class BootstrapServer:
    def __init__(self, host: str, port: int) -> None:
        server = (_Ipv6Server if ":" in host else _Server)((host, port), _Handler)
        server.secret, server.replicas, self._server = read_settings().secret, {}, server
        threading.Thread(target=server.serve_forever, name="kvferry-bootstrap", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    # Every rank of every decode server may ask at once.
    request_queue_size = 1024
    secret: str | None
    replicas: dict[int, Any]


class _Ipv6Server(_Server):
    address_family = socket.AF_INET6


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = HTTP_TIMEOUT_S

    def do_GET(self) -> None:
        self._answer(
            200 if self.path in (PATH, "/health") else 404,
            [it for _, it in sorted(self.server.replicas.items())],
        )

    def do_PUT(self) -> None:
        """A rank's first entry stays, and workers register before their server takes requests."""
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            body = self.rfile.read(whole(int(self.headers["Content-Length"]), range(MAX_BYTES)))
            if hmac.compare_digest(self.headers["Proof"], _proof(self.server.secret, body)):
                entry = json.loads(body)
                kept = self.server.replicas.setdefault(whole(entry["rank"], range(1024)), entry)
                return self._answer(200 if kept == entry else 409, None)
        self._answer(403, None)

    def _answer(self, status: int, content: Any) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _proof(secret: str | None, body: bytes) -> str:
    return derive(secret or "", "register", body)


def call(
    host: str, port: int, method: str, path: str, timeout: float | None, *request: Any
) -> tuple[int, bytes]:
    """It takes no proxy and follows no redirect. `request` is the body and the headers."""
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout)) as connection:
        try:
            connection.request(method, path, *request)
            answer = connection.getresponse()
            return answer.status, answer.read(MAX_BYTES)
        except http.client.HTTPException as error:
            raise ConnectionError(f"it does not answer in HTTP ({type(error).__name__})") from None


def register(
    host: str,
    port: int,
    rank: int,
    ranks: int,
    workers: Workers,
    http_port: int,
    secret: str | None,
) -> None:
    """Enters the workers of one of the data-parallel `ranks`."""
    params = TransferParams(workers, (), True, "0" * 32, None).to_json(secret)
    entry = {"rank": rank, "ranks": ranks, "http_port": http_port, "params": params}
    body, deadline = json.dumps(entry).encode(), time.monotonic() + REGISTER_S
    while True:
        try:
            headers = {"Proof": _proof(secret, body)}
            status, _ = call(host, port, "PUT", PATH, HTTP_TIMEOUT_S, body, headers)
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    if status != 200:
        raise ValueError(
            f"the bootstrap server at {host}:{port} refused kvferry's workers ({status}); give each "
            "prefill server its own --disaggregation-bootstrap-port, and all nodes one secret"
        )


class Directory:
    """Remembers each prefill server for as long as the links to it last."""

    def __init__(self, links: Links, settings: Settings) -> None:
        self._links, self._settings = links, settings
        self._known: dict[tuple[str, int], Future[PrefillServer]] = {}

    def find(self, host: str, port: int) -> "Future[PrefillServer]":
        if (host, port) not in self._known or self._is_stale(self._known[host, port]):
            self._known = {at: it for at, it in self._known.items() if not self._is_stale(it)}
            self._known[host, port] = self._links.run(lambda: self._fetch(host, port), True)
        return self._known[host, port]

    def _is_stale(self, found: "Future[PrefillServer]") -> bool:
        return found.done() and not (
            found.exception() is None and all(map(self._links.are_up, found.result().replicas))
        )

    def _fetch(self, name: str, port: int) -> PrefillServer:
        """The address comes from a request, so only what its answer proves is trusted."""
        try:
            whole(port, range(1, 65536))
            found = socket.getaddrinfo(name.strip("[]"), port, type=socket.SOCK_STREAM)
            hosts = [str(it[4][0]) for it in found]
            if not (hosts := [it for it in hosts if self._settings.may_dial(it, proved=True)]):
                raise ValueError(
                    "it is outside prefill_networks, or loopback if there is no secret"
                )
            # A name such as localhost has an address in each family, and the server only one.
            for host in hosts[:-1]:
                with contextlib.suppress(OSError):
                    return self._read(host, port)
            return self._read(hosts[-1], port)
        except (OSError, ValueError) as error:
            reason = "unreachable" if isinstance(error, OSError) else "bad_parameters"
            raise Fault(
                reason, f"cannot use the prefill server at {name}:{port}: {error}"
            ) from None

    def _read(self, host: str, port: int) -> PrefillServer:
        status, body = call(host, port, "GET", PATH, HTTP_TIMEOUT_S)
        try:
            entries: Any = json.loads(body) if status == 200 else None
            if entries == [] or len(entries) != entries[0]["ranks"]:
                raise ConnectionError("its workers have not all started")
            listed, http_port = [it["params"] for it in entries], entries[0]["http_port"]
        except (ValueError, TypeError, LookupError, RecursionError):
            raise ValueError("that is not the bootstrap port of a server with kvferry") from None
        replicas = [TransferParams.from_json(it, self._settings).workers for it in listed]
        return PrefillServer(host, whole(http_port, range(1, 65536)), replicas)
