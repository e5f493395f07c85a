"""The KV connector for vLLM. Choose it with

--kv-transfer-config '{"kv_connector": "KvferryConnector",
                       "kv_connector_module_path": "kvferry.vllm", "kv_role": "kv_both"}'
"""

from ._connector import KvferryConnector

__all__ = ["KvferryConnector"]
