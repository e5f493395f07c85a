"""The connector's half in each of vLLM's workers: one engine, its offers and its loads."""

from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from .._serving.endpoint import Endpoint
from .._serving.messages import Reports, StepMetadata
from .._serving.settings import Settings
from .._serving.workers import Place
from ._identity import identity
from ._internals import hands_out_only_idle_blocks
from ._layout import CacheMap
from ._metrics import Stats

logger = init_logger("vllm.kvferry")


class Worker(Endpoint):
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, settings: Settings, caches: dict[str, Any]
    ) -> None:
        parallel = vllm_config.parallel_config
        rank, degree = get_tensor_model_parallel_rank(), parallel.tensor_parallel_size
        place = Place(rank, degree, parallel.pipeline_parallel_size)
        self._map = CacheMap(vllm_config, kv_cache_config, caches, place)
        # Each microbatch passes through every layer, so one pass does not make a layer final.
        self._by_layer = not parallel.use_ubatching
        self._loads_at_once = hands_out_only_idle_blocks(vllm_config, kv_cache_config)
        is_consumer = vllm_config.kv_transfer_config.is_kv_consumer
        index = parallel.data_parallel_index * parallel.world_size + parallel.rank
        listen = settings.listen_address(index, get_ip)
        super().__init__(
            self._map,
            identity(vllm_config, settings),
            place,
            listen,
            settings,
            logger,
            not is_consumer,
        )
        self._reports, self._stats = Reports(), Stats()
        self._idle = True
        # Where a prefix fails to return, the scheduler has it computed, whatever vLLM's policy.
        self._returning: set[str] = set()

    def apply(self, metadata: StepMetadata) -> None:
        self._idle = metadata.idle
        self.sender.apply(metadata)
        for blocks in metadata.loads.values():
            self._map.clear_unfilled(blocks)
        self._returning |= metadata.returns.keys()
        must_wait = (metadata.loads or metadata.returns) and not self._loads_at_once
        self.receiver.apply(metadata, self.event() if must_wait else None)
        self.holdings.apply(metadata)

    def layer_written(self, name: str) -> None:
        if self._by_layer and (layer := self._map.final_layer_after(name)) is not None:
            self.sender.layer_written(layer, self.gpu_stream())

    def end_step(self) -> None:
        self.sender.end_step(self.gpu_stream(), None if self._idle else self.event())

    def poll(self) -> Any:
        """Names each request once, and a load only when nothing can write to its pages."""
        results, loads = KVConnectorTransferResults(), self.receiver.poll(self._idle)
        results.finished_sending |= self.sender.poll()
        results.finished_recving |= loads.keys()
        results.failed_recving |= {it for it in loads.keys() - self._returning if not loads[it]}
        self._returning -= loads.keys()
        reports = self.receiver.take_reports().merge(self.holdings.poll())
        for name, value in self.observations(reports):
            self._stats.record(name, value)
        self._reports = self._reports.merge(reports)
        return results

    def take_reports(self) -> Reports | None:
        reports, self._reports = self._reports, Reports()
        return None if reports.is_empty() else reports

    def take_stats(self) -> Stats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats
