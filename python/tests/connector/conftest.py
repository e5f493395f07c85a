import pytest


@pytest.fixture(scope="session", autouse=True)
def needs_vllm():
    pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")
