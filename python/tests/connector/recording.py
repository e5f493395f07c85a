"""kvferry's connector, which also saves the pages that it offers and that it has loaded."""

import os
from pathlib import Path
from typing import Any

import torch
from kvferry.vllm import KvferryConnector


class RecordingConnector(KvferryConnector):
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        super().register_kv_caches(kv_caches)
        self.caches = kv_caches
        self.loading: dict[str, Any] = {}

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        for _, new in connector_metadata.step.blocks:
            self.save("offered", new.blocks)
        self.loading |= connector_metadata.step.loads
        super().bind_connector_metadata(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        for request_id in results.finished_recving:
            self.save("loaded", self.loading.pop(request_id))
        return results

    def save(self, what: str, blocks: Any) -> None:
        """Reads vLLM's own tensors, with no help from the connector's layout."""
        pages = {}
        for group, (_, ids) in blocks.groups.items():
            for name in self._kv_cache_config.kv_cache_groups[group].layer_names:
                by_block = self.caches[name].unflatten(0, (self._kv_cache_config.num_blocks, -1))
                pages[name] = by_block[ids].view(torch.uint8)
        torch.save(pages, Path(os.environ["RECORDINGS"], f"{what}-{blocks.tokens}"))
