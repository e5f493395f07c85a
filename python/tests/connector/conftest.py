import pytest


@pytest.fixture(scope="session", autouse=True)
def needs_vllm():
    pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")


@pytest.fixture(scope="module")
def unloaded(tmp_path_factory):
    """Makes the folder of a model that is never run, so that any weights will do."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig

    def make(**fields):
        folder = tmp_path_factory.mktemp("model")
        config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 2048} | fields
        LlamaConfig(**config).save_pretrained(folder)
        save_file({"table": torch.ones(900, 64)}, folder / "model.safetensors")
        return folder

    return make
