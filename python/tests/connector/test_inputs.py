"""Which requests get which caches, under vLLM's real scheduler."""

import json
import logging
from functools import partial

import pytest
import torch
from processes import prompt
from safetensors.torch import save_file

pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")

from kvferry._serving.adapters import Adapters
from kvferry.vllm import _inputs
from stand_in import ASK, one_after_the_other, pair, run, settle
from vllm.lora.request import LoRARequest
from vllm.multimodal import inputs as multimodal

IMAGE_TOKEN = 3
WITH_IMAGE = prompt(10, seed=1) + [IMAGE_TOKEN] * 40 + prompt(10, seed=2)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def servers(request, unloaded):
    return pair(unloaded(image_token_id=IMAGE_TOKEN), stream=request.param)


@pytest.fixture(autouse=True)
def no_encoder(monkeypatch):
    monkeypatch.setattr("vllm.v1.request.Request.has_encoder_inputs", False)


def image(name, embeddings=None):
    data = {"pixel_values": torch.rand(4)} if embeddings is None else {"image_embeds": embeddings}
    field = multimodal.MultiModalBatchedField()
    item = {key: multimodal.MultiModalFieldElem(it, field) for key, it in data.items()}
    place = multimodal.PlaceholderRange(10, 40)
    data = multimodal.MultiModalKwargsItem(item)
    return {"mm_features": [multimodal.MultiModalFeatureSpec(data, "image", name, place)]}


def made_up():
    """As Dynamo gives them to decode."""
    return image("made up", torch.full((40, 8), 7.0))


def offer(prefill, tokens, **more):
    asked = prefill.add(f"p{len(prefill.answers)}", tokens, ASK, **more)
    run([prefill], lambda: asked in prefill.answers)
    return prefill.answers[asked]


def assert_fails_uncomputed(prefill, decode, tokens, params, **more):
    loaded = decode.add("d", tokens, params, 3, **more)
    run([prefill, decode], lambda: loaded in decode.answers)
    assert loaded in decode.failed and decode.computed[loaded] == 0
    settle(decode)


def test_a_cache_is_taken_only_for_the_same_embeddings_images_and_salt(servers):
    def embeddings(value):
        return {"prompt_embeds": torch.full((60, 8), value, dtype=torch.bfloat16)}

    for seed, make in enumerate(
        [embeddings, lambda n: image(str(n)), lambda n: {"cache_salt": str(n)}]
    ):
        assert one_after_the_other(*servers, prompt(60, seed), make(1), make(2))[0] == 60
        assert one_after_the_other(*servers, prompt(60, seed + 9), make(3), make(3))[0] == 1


@pytest.mark.parametrize("given", [dict, made_up], ids=["tokens alone", "made-up embeddings"])
def test_placeholders_get_the_cache_of_their_own_image(servers, given):
    prefill, decode = servers
    for name in "ab":
        assert one_after_the_other(prefill, decode, WITH_IMAGE, image(name), given())[0] == 1
    # Both loads were whole: the second took no block of the first image.
    assert decode.loaded_tokens == 2 * len(WITH_IMAGE) and not decode.failed


@pytest.mark.parametrize("given", [dict, made_up], ids=["tokens alone", "made-up embeddings"])
def test_placeholders_are_never_computed(servers, given):
    prefill, decode = servers
    assert_fails_uncomputed(prefill, decode, WITH_IMAGE, {"do_remote_prefill": True}, **given())
    other = offer(prefill, [*WITH_IMAGE, 9], **image("a"))
    assert_fails_uncomputed(prefill, decode, WITH_IMAGE, other, **given())
    params = offer(prefill, WITH_IMAGE, **image("a"))
    assert_fails_uncomputed(prefill, decode, WITH_IMAGE, params, prompt_logprobs=1, **given())
    ends_in_image = WITH_IMAGE[:50]
    params = offer(prefill, ends_in_image, **image("a"))
    assert_fails_uncomputed(prefill, decode, ends_in_image, params, **given())

    loaded = decode.add("d", WITH_IMAGE, offer(prefill, WITH_IMAGE, **image("a")), 99, **given())
    run(servers, lambda: decode.computed[loaded])
    decode.scheduler.reset_prefix_cache(reset_running_requests=True)
    settle(decode)
    assert loaded in decode.failed and decode.computed[loaded] == 1

    params = offer(prefill, WITH_IMAGE, **image("a"))
    prefill.worker.shutdown()
    assert_fails_uncomputed(decode, decode, WITH_IMAGE, params, **given())


def test_embeddings_that_are_not_those_of_prefill_are_not_computed(servers):
    params = offer(servers[0], WITH_IMAGE, **image("a"))
    assert_fails_uncomputed(*servers, WITH_IMAGE, params, **image("b", torch.rand(40, 8)))


def adapter(folder, weight=1.0, number=1, **config):
    folder.mkdir(exist_ok=True)
    weights = torch.ones(999)
    weights[3] = weight
    save_file({"lora_A": weights}, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["q", "v"]} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("tuned", number, str(folder))


def reader(names_suffice=False):
    return partial(_inputs.adapter_digest, Adapters(names_suffice, logging.getLogger()))


def test_an_adapter_is_known_by_its_content(tmp_path):
    def digest(*args, **config):
        return reader()(adapter(*args, **config))

    first = digest(tmp_path / "a")
    assert first == digest(tmp_path / "b", target_modules=["v", "q"], base_model_name_or_path="/m")
    assert first not in (digest(tmp_path / "a", 2.0), digest(tmp_path / "a", lora_alpha=32))

    read = reader()
    assert read(adapter(tmp_path / "c")) == first
    replaced, second = adapter(tmp_path / "c", 2.0), digest(tmp_path / "a", 2.0)
    assert read(replaced) not in (first, second)
    replaced.load_inplace = True
    assert read(replaced) == second

    absent = LoRARequest("tuned", 1, str(tmp_path / "absent"))
    for names_suffice in False, True:
        ours, theirs = (reader(names_suffice)(absent) for _ in range(2))
        assert (ours == theirs) == names_suffice


def test_another_adapter_of_the_same_name_gets_no_cache(servers, tmp_path):
    def lora(folder, *args):
        return {"lora_request": adapter(tmp_path / folder, *args)}

    assert one_after_the_other(*servers, prompt(60, 1), lora("a"), lora("b", 2.0))[0] == 60
    assert (
        one_after_the_other(*servers, prompt(60, 2), lora("c", 1.0, 2), lora("d", 1.0, 3))[0] == 1
    )
