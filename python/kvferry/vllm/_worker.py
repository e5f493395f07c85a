"""The connector's half in each worker: one engine, its offers and its loads. No call waits."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from .. import Claim, Engine, Offer, Pages, Peer, PeerLost, Receipt, Transfer, TransferError, gather
from ._layout import CacheMap
from ._messages import Address, Orders, Timing, Timings
from ._metrics import Stats
from ._params import Voucher
from ._settings import Settings

logger = init_logger("vllm.kvferry")
# Connecting to a dead host takes seconds, and must not hold up the others.
CONNECTING_THREADS = 8
# A request's claims, and the transport of the first.
_Claims = tuple[list[Claim], str]


@dataclass
class _Load:
    claims: "Future[_Claims]"
    pages: list[Pages]
    # On a GPU: the end of the earlier work that may still write these pages.
    pages_free: Any
    asked_unix: float
    asked: float
    pulled: float = 0
    transfer: Transfer | None = None
    dropped: bool = False


class Worker:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, settings: Settings, caches: dict[str, Any]
    ) -> None:
        parallel = vllm_config.parallel_config
        rank, degree = get_tensor_model_parallel_rank(), parallel.tensor_parallel_size
        self._place = rank, degree, parallel.pipeline_parallel_size
        self._settings, self._codec = settings, settings.make_codec()
        self._map = CacheMap(vllm_config.model_config, kv_cache_config, caches, rank, degree)
        model = settings.model_id or os.path.basename(vllm_config.model_config.model.rstrip("/"))
        layout = self._map.layout(model)
        layout.check_codec(self._codec)

        place = parallel.data_parallel_index * parallel.world_size + parallel.rank
        listen = Address(settings.host, settings.port and settings.port + place, "")
        # Codecs act only over TCP.
        direct = self._codec.name == "raw"
        if not direct and settings.ucx == "always":
            raise ValueError(f"the {self._codec.name} codec cannot act on ucx; use raw")
        ucx: Any = settings.ucx if direct else "never"
        self._engine = Engine(
            layout,
            self._map.pools,
            listen=str(listen),
            secret=settings.secret,
            allow_unauthenticated=settings.allow_unauthenticated,
            same_host=settings.same_host and direct,
            ucx=ucx,
            threads=settings.threads or None,
            connections=settings.threads or None,
            lease=settings.lease_s,
        )
        port = int(self._engine.address.rpartition(":")[2])
        self.address = Address(settings.host, port, self._engine.id)
        logger.info("kvferry listens on %s, with the %s codec", self.address, self._codec.name)
        if not self._codec.exact:
            logger.warning("kvferry's %s codec is lossy: it changes outputs", self._codec.name)

        self._connector = ThreadPoolExecutor(CONNECTING_THREADS, "kvferry-connect")
        self._peers: dict[Address, Future[Peer]] = {}
        self._offers: dict[str, Offer | None] = {}
        self._claims: dict[str, Future[_Claims]] = {}
        self._loads: dict[str, _Load] = {}
        self._timings: list[tuple[str, Timing]] = []
        self._stats = Stats()

    def carry_out(self, orders: Orders) -> None:
        on_gpu = self._map.device.type == "cuda"
        stream = torch.cuda.current_stream(self._map.device) if on_gpu else None
        for request_id, (ticket, blocks) in orders.offers.items():
            try:
                pages = self._map.pages(blocks)
                self._offers[request_id] = self._engine.offer(pages, ticket=ticket, stream=stream)
            except (TransferError, ValueError) as error:
                logger.error("Cannot offer the cache of %r: %s", request_id, error)
                self._offers[request_id] = None
        for request_id, voucher in orders.claims.items():
            self._claims[request_id] = self._claim(voucher)
        for request_id, blocks in orders.loads.items():
            asked = time.time(), time.perf_counter()
            self._map.clear_unfilled(blocks)
            pages, pages_free = self._map.pages(blocks), stream.record_event() if stream else None
            self._loads[request_id] = _Load(self._claims.pop(request_id), pages, pages_free, *asked)
        for request_id in orders.drops:
            if claims := self._claims.pop(request_id, None):
                claims.add_done_callback(_release)
            elif load := self._loads.get(request_id):
                load.dropped = True
                load.claims.add_done_callback(_release)
                if load.transfer:
                    load.transfer.cancel()
        for load in self._loads.values():
            self._start(load)

    def _claim(self, voucher: Voucher) -> "Future[_Claims]":
        sources = list(voucher.sources(*self._place))
        links = [self._link(address) for address, _ in sources]

        def claim() -> _Claims:
            peers = [link.result() for link in links]
            # The prefill server answers a step before its workers make the offer.
            claims = [
                peer.claim(voucher.ticket, readers=readers, wait_for_offer=True)
                for peer, (_, readers) in zip(peers, sources, strict=True)
            ]
            return claims, peers[0].transport

        if not all(link.done() for link in links):
            # The links were queued first, so this waits for nothing that waits for it.
            return self._connector.submit(claim)
        claims: Future[_Claims] = Future()
        try:
            claims.set_result(claim())
        except (TransferError, ValueError) as error:
            claims.set_exception(error)
        return claims

    def _link(self, address: Address) -> "Future[Peer]":
        def is_dead(link: "Future[Peer]") -> bool:
            return link.done() and (link.exception() is not None or not link.result().connected)

        if address not in self._peers or is_dead(self._peers[address]):
            self._peers = {known: link for known, link in self._peers.items() if not is_dead(link)}
            self._peers[address] = self._connector.submit(self._connect, address)
        return self._peers[address]

    def _connect(self, address: Address) -> Peer:
        peer = self._engine.connect(str(address))
        if peer.id != address.engine:
            peer.close()
            raise PeerLost(f"the prefill worker at {address} has restarted")
        logger.info("kvferry pulls from %s over %s", address, peer.transport)
        return peer

    def _start(self, load: _Load) -> None:
        if load.transfer or load.dropped or not load.claims.done() or load.claims.exception():
            return
        if load.pages_free is not None and not load.pages_free.query():
            return
        settings, load.pulled = self._settings, time.perf_counter()
        try:
            load.transfer = gather(
                load.claims.result()[0],
                load.pages,
                codec=self._codec,
                checksum=settings.checksum,
                timeout=settings.timeout_s,
            )
        except (TransferError, ValueError) as error:
            load.claims = Future()
            load.claims.set_exception(error)

    def poll(self) -> Any:
        """Names each request once, and a load only when nothing can write to its pages."""
        results = KVConnectorTransferResults()
        for request_id, offer in list(self._offers.items()):
            if why := offer.wait(0) if offer else "withdrawn":
                del self._offers[request_id]
                results.finished_sending.add(request_id)
                if why == "expired":
                    self._stats.record("expired_offers", 1)
        for request_id, load in list(self._loads.items()):
            try:
                if not self._has_ended(request_id, load):
                    continue
            except (TransferError, ValueError) as error:
                results.failed_recving.add(request_id)
                if not load.dropped:
                    logger.error("Cannot load the cache of %r: %s", request_id, error)
                    self._stats.record("failed_loads", 1)
            del self._loads[request_id]
            results.finished_recving.add(request_id)
        return results

    def _has_ended(self, request_id: str, load: _Load) -> bool:
        self._start(load)
        if not load.transfer:
            if load.claims.done():
                load.claims.result()
            return load.dropped
        receipt = load.transfer.wait(0)
        if receipt:
            self._record(request_id, load, receipt)
        return receipt is not None

    def _record(self, request_id: str, load: _Load, receipt: Receipt) -> None:
        total, queue = time.perf_counter() - load.asked, load.pulled - load.asked + receipt.queue_s
        timing = Timing(
            asked=load.asked_unix,
            started=load.asked_unix + queue,
            landed=load.asked_unix + queue + receipt.wire_s,
            known=load.asked_unix + total,
            sent=receipt.send_started_unix,
            bytes=receipt.bytes,
            wire_bytes=receipt.wire_bytes,
            transport=load.claims.result()[1],
        )
        self._timings.append((request_id, timing))
        self._stats.record("transfer_seconds", total)
        self._stats.record("queue_seconds", queue)
        self._stats.record("wire_seconds", receipt.wire_s)
        self._stats.record("bytes", receipt.bytes)
        self._stats.record("wire_bytes", receipt.wire_bytes)

    def take_timings(self) -> Timings | None:
        timings, self._timings = self._timings, []
        return Timings(timings) if timings else None

    def take_stats(self) -> Stats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats

    def close(self) -> None:
        self._connector.shutdown(wait=False, cancel_futures=True)
        self._engine.close()


def _release(claims: "Future[_Claims]") -> None:
    if not claims.cancelled() and not claims.exception():
        for claim in claims.result()[0]:
            claim.release()
