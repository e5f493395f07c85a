"""kvferry's connector, which also wipes part of each loaded cache of one length."""

import os
from typing import Any

from kvferry.vllm import KvferryConnector

DAMAGED_TOKENS = int(os.environ["DAMAGED_TOKENS"])


class DamagingConnector(KvferryConnector):
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        super().register_kv_caches(kv_caches)
        self.caches = kv_caches
        self.doomed: dict[str, list[int]] = {}

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        for request_id, blocks in connector_metadata.step.loads.items():
            if blocks.tokens == DAMAGED_TOKENS:
                self.doomed[request_id] = blocks.groups[0][1][1::4]
        super().bind_connector_metadata(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        for request_id in results.finished_recving & self.doomed.keys():
            ids = self.doomed.pop(request_id)
            for cache in self.caches.values():
                cache.unflatten(0, (self._kv_cache_config.num_blocks, -1))[ids] = 0
        return results
