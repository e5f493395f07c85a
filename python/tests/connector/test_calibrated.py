"""The calibrated codec, streamed behind the real router, on a small generated model."""

import subprocess
import sys
import uuid

import pytest
from kvferry._serving.settings import Settings
from kvferry._weights import checkpoint_files
from processes import prompt, running
from servers import assert_no_page_is_held, assert_same_output, router, vllm

FLAGS = "--dtype float32 --max-model-len 2000 --max-num-batched-tokens 200"


@pytest.fixture(scope="module")
def calibrated(saved, tmp_path_factory):
    model, codebook = saved("llama"), tmp_path_factory.mktemp("calibrated") / "codebook"
    flags = f"--model {model} --max-kl 0.0001 --tensor-parallel 2 --out {codebook}".split()
    subprocess.run([sys.executable, "-m", "kvferry", "calibrate", *flags], check=True)
    return model, {
        "stream": True,
        "same_host": False,
        "codec": "calibrated",
        "codebook": str(codebook),
    }


@pytest.mark.parametrize("sides", [("native", "torch"), ("torch", "native")], ids="-to-".join)
def test_answers_stay_close_across_degrees_chunks_and_prefix_hits(sides, calibrated, tmp_path):
    model, settings = calibrated
    first, second = ({"kv_connector_extra_config": settings | {"transforms": it}} for it in sides)
    pair = (
        vllm(model, tmp_path / "prefill.log", f"{FLAGS} --tensor-parallel-size 2", first),
        vllm(model, tmp_path / "decode.log", FLAGS, second),
    )
    with (
        running(*pair) as (prefill, decode),
        running(router([prefill], [decode], tmp_path / "router.log")) as (front,),
    ):
        long = prompt(700, seed=1)
        # The router's first request is not streamed, and the last one begins like another.
        for tokens, new in (prompt(75, seed=0), 74), (long, 699), (long[:320] + prompt(99, 2), 98):
            before = decode.prompt_tokens("external_kv_transfer")
            split = front.complete(tokens)
            assert decode.prompt_tokens("external_kv_transfer") - before in (new, new + 1)
            exact = decode.complete(tokens, cache_salt=uuid.uuid4().hex)
            assert_same_output(split, exact, tolerance=0.1)
            assert split["choices"][0]["logprobs"] != exact["choices"][0]["logprobs"]
        sent, held = (decode.metric(f"kvferry_{it}_total") for it in ("wire_bytes", "bytes"))
        assert held / sent > 3
        assert_no_page_is_held(prefill, decode)


def test_a_missing_damaged_or_foreign_codebook_stops_the_server(calibrated, saved):
    model, settings = calibrated
    for codebook, cause in ("", "needs a codebook"), (__file__, "it is damaged"):
        with pytest.raises(ValueError, match=cause):
            Settings.of(settings | {"codebook": codebook})
    Settings.of(settings).check_weights(checkpoint_files(model))
    with pytest.raises(ValueError, match="is for other weights"):
        Settings.of(settings).check_weights(
            checkpoint_files(saved("llama", initializer_range=0.05))
        )
