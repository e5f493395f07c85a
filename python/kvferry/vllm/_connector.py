"""vLLM's connector interface, passed on to the scheduler's half or to a worker's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from .._serving.messages import Reports, StepMetadata
from .._serving.settings import Settings
from .._serving.workers import Address
from ._internals import TESTED_VERSIONS
from ._metrics import PromMetrics, Stats
from ._scheduler import Scheduler, logger
from ._worker import Worker


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    address: Address


@dataclass
class Metadata(base.KVConnectorMetadata):
    step: StepMetadata


@dataclass
class StepReports(base.KVConnectorWorkerMetadata):
    reports: Reports

    def aggregate(self, other: Any) -> "StepReports":
        return StepReports(self.reports.merge(other.reports))


class KvferryConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """The decode server pulls each request's pages from the prefill server's workers."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config.kv_transfer_config.kv_connector_extra_config or {})
        parallel = vllm_config.parallel_config
        if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
            raise ValueError("kvferry does not support context parallelism")
        if vllm_config.model_config.is_encoder_decoder:
            raise ValueError("kvferry does not support encoder-decoder models")
        # Before 0.33, vLLM does not ask `supports_sleep_mode`.
        if vllm_config.model_config.enable_sleep_mode:
            raise ValueError("kvferry does not support sleep mode")
        self._worker: Worker | None = None
        self._close: Callable[[], None] = lambda: None
        self._schedules = role == base.KVConnectorRole.SCHEDULER
        if self._schedules:
            self._scheduler = Scheduler(vllm_config, kv_cache_config, self._settings)
            self._close = self._scheduler.close
            if not vllm.__version__.startswith(TESTED_VERSIONS):
                tested = " and ".join(f"{version}x" for version in TESTED_VERSIONS)
                logger.warning("kvferry is tested on vLLM %s, not %s", tested, vllm.__version__)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        # Each head of a page is then one run of bytes, whatever the tensor-parallel degrees.
        return (
            None
            if vllm_config.model_config is None or vllm_config.model_config.use_mla
            else "LBHNC"
        )

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        # Sleeping unmaps memory that peers may have open.
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Since vLLM 0.35: asks for memory that UCX can register and that has an IPC handle."""
        return base.KVCacheAccess.REGISTERS | base.KVCacheAccess.LEGACY_IPC

    @property
    def supports_transfer_polling(self) -> bool:
        """Since vLLM 0.35: results may be asked for between steps."""
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PromMetrics:
        return PromMetrics(*args, **kwargs)

    # In the scheduler's process.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        self._scheduler.learn_workers({place: it.address for place, it in metadata.items()})

    def on_new_request(self, request: Any) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if (loadable := self._scheduler.loadable_tokens(request, num_computed_tokens)) is None:
            return None, False
        missing = loadable - num_computed_tokens
        return max(missing, 0), missing > 0

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.load(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        return Metadata(self._scheduler.take_metadata(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        news = connector_output.kv_connector_worker_meta
        reports = news.reports if isinstance(news, StepReports) else None
        self._scheduler.note_results(reports, connector_output.finished_recving or set())

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, block_ids)

    # In each worker's.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker = Worker(self._vllm_config, self._kv_cache_config, self._settings, kv_caches)
        self._close = self._worker.close

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._worker.address) if self._worker else None

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        if self._worker and isinstance(kv_connector_metadata, Metadata):
            self._worker.sender.restart_preempted(kv_connector_metadata.step)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        """It is applied here, so that its transfers overlap this step's forward pass."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker and isinstance(connector_metadata, Metadata):
            self._worker.apply(connector_metadata.step)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Full CUDA graphs skip this. Pages then leave when their step ends."""
        if self._worker and self._settings.stream:
            self._worker.layer_written(layer_name)

    def wait_for_save(self) -> None:
        """It waits for nothing: pages are offered where they lie."""
        if self._worker:
            self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.poll() if self._worker else base.KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> StepReports | None:
        reports = self._worker.take_reports() if self._worker else None
        return StepReports(reports) if reports else None

    def get_kv_connector_stats(self) -> Stats | None:
        if self._worker:
            return self._worker.take_stats()
        stats = Stats()
        for observation in self._scheduler.take_observations() if self._schedules else ():
            stats.record(*observation)
        return None if stats.is_empty() else stats

    def shutdown(self) -> None:
        self._close()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started already."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of it has landed."""
