"""vLLM's connector interface, passed on to the scheduler's half or to a worker's."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from ._messages import Address, Orders, Timings
from ._metrics import PromMetrics, Stats
from ._scheduler import Scheduler
from ._settings import Settings
from ._worker import Worker


class KvferryConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """The decode server pulls each request's pages from the prefill server's workers."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config)
        self._worker: Worker | None = None
        if role == base.KVConnectorRole.SCHEDULER:
            self._scheduler = Scheduler(vllm_config, kv_cache_config, self._settings)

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

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Address]
    ) -> None:
        self._scheduler.learn_workers(metadata)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        missing = self._scheduler.loadable_tokens(request) - num_computed_tokens
        return max(missing, 0), missing > 0

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.load(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.take_orders()

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.note_results(connector_output)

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

    def get_handshake_metadata(self) -> Address | None:
        return self._worker.address if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        """Orders are carried out here, so that their transfers overlap this step's forward pass."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker and isinstance(connector_metadata, Orders):
            self._worker.carry_out(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.poll() if self._worker else base.KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> Timings | None:
        return self._worker.take_timings() if self._worker else None

    def get_kv_connector_stats(self) -> Stats | None:
        return self._worker.take_stats() if self._worker else None

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started already."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of it has landed."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Pages are offered where they lie."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""
