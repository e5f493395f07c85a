import pytest


@pytest.fixture(scope="session", autouse=True)
def needs_sglang():
    pytest.importorskip("sglang.srt", reason="needs SGLang: see .ci/sglang-env")
