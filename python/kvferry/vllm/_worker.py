"""The connector's half in each of vLLM's workers: one engine, its offers and its loads."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from .._serving.links import Links
from .._serving.messages import Reports, StepMetadata, Timing
from .._serving.receiver import Receiver
from .._serving.sender import Sender
from .._serving.settings import Settings
from .._serving.workers import Address, Place
from ._identity import identity
from ._internals import hands_out_only_idle_blocks
from ._layout import CacheMap
from ._metrics import Stats

logger = init_logger("vllm.kvferry")
# Connecting to a dead host takes seconds, and must not hold up the others.
CONNECTING_THREADS = 8


class Worker:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, settings: Settings, caches: dict[str, Any]
    ) -> None:
        parallel, codec = vllm_config.parallel_config, settings.make_codec()
        rank, degree = get_tensor_model_parallel_rank(), parallel.tensor_parallel_size
        place = Place(rank, degree, parallel.pipeline_parallel_size)
        self._map = CacheMap(vllm_config, kv_cache_config, caches, place)
        layout = self._map.layout(identity(vllm_config, settings))
        layout.check_codec(codec)
        # Each microbatch passes through every layer, so one pass does not make a layer final.
        self._by_layer = not parallel.use_ubatching
        self._loads_at_once = hands_out_only_idle_blocks(vllm_config, kv_cache_config)

        host = settings.own_address(get_ip)
        index = parallel.data_parallel_index * parallel.world_size + parallel.rank
        listen = Address(host, settings.port and settings.port + index, "")
        self._engine = engine = settings.start_engine(layout, self._map.pools, str(listen))
        self.address = Address(host, int(engine.address.rpartition(":")[2]), engine.id)
        logger.info("kvferry listens on %s, with the %s codec", self.address, codec.name)
        if not codec.exact:
            logger.warning("kvferry's %s codec is lossy: it changes outputs", codec.name)

        self._connecting = ThreadPoolExecutor(
            CONNECTING_THREADS, "kvferry-connect", self._use_device
        )
        self._marking = ThreadPoolExecutor(1, "kvferry-mark", self._use_device)
        links = Links(engine, place, self._connecting, logger)
        self.sender = Sender(engine, self._map.pages, self._marking, logger)
        self._receiver = Receiver(links, self._map.pages, settings, logger)
        self._reports, self._stats = Reports(), Stats()
        self._idle = True

    def _use_device(self) -> None:
        """A new thread would otherwise open a context on the first GPU, which takes memory there."""
        if self._map.device.type == "cuda":
            torch.cuda.set_device(self._map.device)

    def _gpu_stream(self) -> Any:
        on_gpu = self._map.device.type == "cuda"
        return torch.cuda.current_stream(self._map.device) if on_gpu else None

    def _event(self) -> Any:
        """Waiting for a blocking event sleeps, where waiting for any other spins."""
        stream = self._gpu_stream()
        return stream.record_event(torch.cuda.Event(blocking=True)) if stream else None

    def apply(self, metadata: StepMetadata) -> None:
        self._idle = metadata.idle
        self.sender.apply(metadata)
        for blocks in metadata.loads.values():
            self._map.clear_unfilled(blocks)
        must_wait = metadata.loads and not self._loads_at_once
        self._receiver.apply(metadata, self._event() if must_wait else None)

    def layer_written(self, name: str) -> None:
        if self._by_layer and (layer := self._map.final_layer_after(name)) is not None:
            self.sender.layer_written(layer, self._gpu_stream())

    def end_step(self) -> None:
        self.sender.end_step(self._gpu_stream(), None if self._idle else self._event())

    def poll(self) -> Any:
        """Names each request once, and a load only when nothing can write to its pages."""
        results, loads = KVConnectorTransferResults(), self._receiver.poll()
        results.finished_sending |= self.sender.poll()
        results.finished_recving |= loads.keys()
        results.failed_recving |= {
            request_id for request_id, succeeded in loads.items() if not succeeded
        }
        reports = self._receiver.take_reports()
        self._count(reports)
        self._reports = self._reports.merge(reports)
        return results

    def _count(self, reports: Reports) -> None:
        if self.sender.expired:
            self._stats.record("expired_offers", self.sender.expired)
            self.sender.expired = 0
        for _, outcome in reports.loads:
            if not isinstance(outcome, Timing):
                self._stats.record("failed_loads", 1)
                continue
            self._stats.record("transfer_seconds", outcome.known - outcome.asked)
            self._stats.record("queue_seconds", outcome.started - outcome.asked)
            self._stats.record("wire_seconds", outcome.landed - outcome.started)
            self._stats.record("bytes", outcome.bytes)
            self._stats.record("wire_bytes", outcome.wire_bytes)

    def take_reports(self) -> Reports | None:
        reports, self._reports = self._reports, Reports()
        return reports if reports.started or reports.loads else None

    def take_stats(self) -> Stats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats

    def close(self) -> None:
        for threads in self._connecting, self._marking:
            threads.shutdown(wait=False, cancel_futures=True)
        self._engine.close()
