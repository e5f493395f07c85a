"""Other models and ways to run servers: each against the decode server on its own."""

import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import quote

from operating import doctor
from processes import eventually, prompt, running
from servers import (
    RECORDING,
    assert_every_byte_arrived,
    assert_no_page_is_held,
    assert_same_output,
    router,
    vllm,
)

FLAGS = "--dtype float32 --max-model-len 1024"
STREAMING = {"kv_connector_extra_config": {"stream": True}}


def assert_hands_over(prefill, decode, lengths, seed=0):
    for length in lengths:
        tokens, before = (
            prompt(length, 1000 * seed + length),
            decode.prompt_tokens("external_kv_transfer"),
        )
        split = decode.complete(tokens, kv_transfer_params=prefill.offer(tokens))
        assert decode.prompt_tokens("external_kv_transfer") - before >= length - 1
        assert_same_output(split, decode.complete(tokens, cache_salt=uuid.uuid4().hex))
    assert_no_page_is_held(prefill, decode)


def test_a_sliding_window_between_pipeline_stages_and_one_server(saved, tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    model = saved("llama", sliding_window=64, layer_types=kinds)
    # On CPUs, later stages get their buffers only in the warm-up that compiling asks for.
    flags = f"{FLAGS} --pipeline-parallel-size 2 --no-enforce-eager -cc.mode=1 -cc.backend=eager"
    staged = vllm(model, tmp_path / "staged.log", flags, STREAMING, TORCHDYNAMO_DISABLE="1")
    with running(staged, vllm(model, tmp_path / "whole.log", FLAGS, STREAMING)) as pair:
        # At 127 the window has just left a page.
        assert_hands_over(*pair, [30, 126, 127, 128, 700])
        assert_hands_over(*pair[::-1], [30, 127, 700], seed=1)


def test_every_byte_of_latent_attention_arrives_from_data_parallel_ranks(saved, tmp_path):
    """vLLM's CPU kernels for its prefill and its decoding disagree, so answers are not compared."""
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    dense = {"first_k_dense_replace": 4, "n_routed_experts": 0, "num_key_value_heads": 4}
    model = saved("deepseek_v2", **latent, **dense, v_head_dim=128, q_lora_rank=None)
    flags = f"{FLAGS} --block-size 16 --no-enable-prefix-caching --max-num-batched-tokens 1024"
    flags += " --data-parallel-size 2 --api-server-count 1"
    # Set to anything, the last lets the ranks share a NUMA node.
    settings = {"RECORDINGS": str(tmp_path), "VLLM_CPU_SIM_MULTI_NUMA": "0"}
    logs = [tmp_path / name for name in ("prefill.log", "decode.log")]
    with running(*(vllm(model, log, flags, RECORDING, **settings) for log in logs)) as pair:
        lengths, (prefill, decode) = [30, 64, 65, 300, 301, 302], pair
        prompts = [prompt(length, seed=length) for length in lengths]
        with ThreadPoolExecutor(len(prompts)) as threads:
            offers = list(threads.map(prefill.offer, prompts))
            list(
                threads.map(
                    lambda it, own: decode.complete(it, kv_transfer_params=own), prompts, offers
                )
            )
        assert len({offer["remote_port"] for offer in offers}) == 2
        assert_no_page_is_held(*pair)
    assert_every_byte_arrived(tmp_path, lengths)


def test_a_rolling_restart_under_load_loses_no_request(saved, tmp_path):
    model, flags = saved("llama"), f"{FLAGS} --shutdown-timeout 60"
    stop, served, routers = threading.Event(), [], []

    def start(name):
        return vllm(model, tmp_path / f"{name}.log", flags, STREAMING)

    def load(client):
        while not stop.wait(0.3):
            served.append(routers[-1].complete(prompt(200, len(served) * 2 + client), max_tokens=2))

    def serves_on():
        enough = len(served) + 6
        eventually("answers", lambda: len(served) > enough or any(it.done() for it in clients))

    def drain_and_stop(server):
        routers[-1].call(f"/workers/{quote(server.url, safe='')}", method="DELETE")
        serves_on()
        assert_no_page_is_held(server)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(90)
        serves_on()

    with ExitStack() as stack:
        decode, a, b = stack.enter_context(running(start("decode"), start("a"), start("b")))
        routers += stack.enter_context(running(router([a, b], [decode], tmp_path / "first.log")))
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop.set)
        clients = [threads.submit(load, client) for client in range(2)]
        serves_on()
        drain_and_stop(a)
        (a,) = stack.enter_context(running(start("a again")))
        # A running router cannot be given a prefill server by hand.
        routers += stack.enter_context(running(router([a, b], [decode], tmp_path / "second.log")))
        serves_on()
        drain_and_stop(b)
        stop.set()
        for client in clients:
            client.result()
        # Nor was any prompt computed a second time.
        assert decode.prompt_tokens("local_compute") <= len(served)
        assert a.prompt_tokens("local_compute") > 0


def test_doctor_names_settings_that_disagree_and_an_answer_that_is_wrong(saved, tmp_path):
    def start(name, model, **settings):
        return vllm(model, tmp_path / name, FLAGS, {"kv_connector_extra_config": settings})

    ours, other = saved("llama"), saved("llama", initializer_range=0.2)
    servers = (
        start("a", ours, model_id="m", codec="int4"),
        start("b", other, model_id="m"),
        start("c", ours, stream=True),
    )
    with running(*servers) as (named, unlike, unnamed):
        # Its prompts are random, and none of them may let a wrong cache pass.
        for _ in range(8):
            found = doctor(unlike, named)
            assert not found["fit"] and "remove model_id" in found["answer"]
        found = doctor(named, unnamed)
        assert not found["fit"] and "serve the same weights" in found["cache"]
        assert all(f"{it} is" in found["settings"] for it in ("model_id", "codec", "stream"))
