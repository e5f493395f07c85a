"""Caches that leave while prefill runs, behind the real router, on a small generated model."""

import json
import signal
import time
import urllib.error
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from operating import assert_every_query_finds_series, doctor
from processes import eventually, prompt, running
from servers import assert_no_page_is_held, assert_same_output, router, vllm

# Pages that only this lease would free outlast every test.
SETTINGS = {
    "stream": True,
    "lease_s": 600,
    "announce_s": 2,
    "same_host": False,
    "local_prefill_tokens": 40,
}
FLAGS = "--dtype float32 --max-model-len 2000 --max-num-batched-tokens 200"
PREFILL_BLOCKS = 66


@pytest.fixture(scope="module")
def site(saved, tmp_path_factory):
    """Chunks end inside pages, prefill has two ranks, and its pages hold little over one prompt."""
    model, folder = saved("llama"), tmp_path_factory.mktemp("streaming")
    settings = SETTINGS | {"timings_file": str(folder / "timings.jsonl")}
    connector = {"kv_connector_extra_config": settings, "kv_load_failure_policy": "recompute"}
    (model / "chat_template.jinja").write_text(
        "{% for it in messages %}{{ it.content }}{% endfor %}"
    )
    own = f"--tensor-parallel-size 2 --num-gpu-blocks-override {PREFILL_BLOCKS}"
    pair = (
        vllm(model, folder / "prefill.log", f"{FLAGS} {own}", connector),
        vllm(model, folder / "decode.log", f"{FLAGS} --max-model-len 1900", connector),
    )
    with (
        running(*pair) as (prefill, decode),
        running(router([prefill], [decode], folder / "router.log")) as (front,),
    ):
        front.complete(prompt(5, seed=0))  # From its second request on, it asks both at once.
        identity = prefill.offer(prompt(1, seed=0))
        decode.complete(prompt(1, seed=0), kv_transfer_params=identity)
        yield SimpleNamespace(
            prefill=prefill, decode=decode, router=front, folder=folder, identity=identity
        )


def alone(site, prompts, **more):
    """A single server's answer. The salt keeps it from the cache that was loaded."""
    return site.decode.complete(prompts, cache_salt=uuid.uuid4().hex, **more)


def rows(site):
    return list(map(json.loads, (site.folder / "timings.jsonl").read_text().splitlines()))


def legs(site):
    """What the router adds to one request for each server."""
    id = uuid.uuid4().hex
    kept = {key: site.identity[key] for key in ("remote_engine_id", "remote_host", "remote_port")}
    params = {"do_remote_prefill": True, "remote_request_id": id, **kept}
    return {"request_id": id}, {"request_id": id, "kv_transfer_params": params}


def moved(site):
    return site.decode.prompt_tokens("external_kv_transfer")


def assert_streams(site, prompts, at_least, **more):
    before = moved(site)
    split = site.router.complete(prompts, **more)
    assert moved(site) - before >= at_least
    assert_same_output(split, alone(site, prompts, **more))
    assert_no_page_is_held(site.prefill, site.decode)


@pytest.mark.parametrize("length", [41, 64, 127, 128, 129, 200, 257, 1500])
def test_answers_equal_a_single_servers(site, length):
    assert_streams(site, prompt(length, seed=length), at_least=length - 1)


def test_pages_land_while_prefill_still_runs(site):
    assert_streams(site, prompt(1800, seed=1), at_least=1799)
    row = rows(site)[-1]
    assert (row["input_tokens_est"], row["layout"]) == (1800, "streamed")
    assert row["queue_s"] < row["hidden_s"]
    assert row["hidden_s"] + row["exposed_s"] == pytest.approx(row["rx_total_s"], abs=1e-4)


def test_samples_and_lists_of_prompts(site):
    prompts = [prompt(150, seed=2), prompt(300, seed=3)]
    before = site.decode.metric("kvferry_bytes_total")
    assert_streams(site, prompts, at_least=448, n=3, temperature=1, top_k=1)
    assert site.decode.metric("kvferry_bytes_total") - before == (160 + 320) * 4096


def test_prefix_hits_on_both_sides(site):
    prefix = prompt(160, seed=4)
    assert_streams(site, prefix + prompt(9, seed=5), at_least=168)
    hits = [it.prompt_tokens("local_cache_hit") for it in (site.prefill, site.decode)]
    assert_streams(site, prefix + prompt(200, seed=6), at_least=199)
    assert [it.prompt_tokens("local_cache_hit") - 160 for it in (site.prefill, site.decode)] == hits
    assert rows(site)[-1]["input_tokens_est"] == 200


def computed(site):
    return sum(it.prompt_tokens("local_compute") for it in (site.prefill, site.decode))


def test_a_conversations_tokens_are_computed_once(site):
    history, counts = [], {"short": 0, "returned": 0}
    for turn, new in enumerate([100, 5, 150, 3, 300]):
        history += prompt(new, seed=30 + turn)
        before = computed(site), site.prefill.metric("kvferry_returned_tokens_total")
        on_prefill = site.prefill.prompt_tokens("local_compute")
        answer = site.router.complete(history, max_tokens=100, return_token_ids=True)
        assert new <= computed(site) - before[0] <= new + 33
        counts["short"] += site.prefill.prompt_tokens("local_compute") == on_prefill
        counts["returned"] += site.prefill.metric("kvferry_returned_tokens_total") > before[1]
        assert_same_output(answer, alone(site, history, max_tokens=100))
        history += answer["choices"][0]["token_ids"]
    assert counts == {"short": 2, "returned": 2}
    assert_no_page_is_held(site.prefill, site.decode)


def test_chats_and_the_responses_api_answer_whichever_server_computes(site):
    def loaded():
        return site.decode.metric("kvferry_requests_total", '"loaded"')

    for text, loads in ("Hi", 0), ("A longer question. " * 9, 1):
        before, messages = loaded(), [{"role": "user", "content": text}]
        chat = {"model": "m", "messages": messages, "max_tokens": 3, "logprobs": True}
        assert json.loads(site.router.call("/v1/chat/completions", chat))["usage"][
            "completion_tokens"
        ]
        asked = {"model": "m", "input": text[::-1], "max_output_tokens": 16}
        assert json.loads(site.router.call("/v1/responses", asked))["usage"]["output_tokens"]
        assert loaded() == before + 2 * loads
    assert_no_page_is_held(site.prefill, site.decode)


def test_doctor_finds_the_pair_fit(site):
    found = doctor(site.prefill, site.decode)
    assert found["fit"] and "over tcp" in found["cache"]
    assert "of 8 tokens" in found["answer"] and "by up to 0.00" in found["answer"]
    assert "agree" in found["settings"] and "GB/s" in found["speed"]


def test_the_dashboard_and_the_alerts_find_their_series(site, tmp_path):
    assert_every_query_finds_series([site.prefill, site.decode], tmp_path)


def test_a_sequential_router_works_too_even_with_one_id_twice(site):
    tokens = prompt(300, seed=7)
    offers = [site.prefill.offer(tokens, request_id="same", cache_salt=it) for it in "ab"]
    for salt, params in zip("ab", offers, strict=True):
        before = moved(site)
        split = site.decode.complete(tokens, kv_transfer_params=params, cache_salt=salt)
        assert moved(site) >= before + 299
        assert_same_output(split, alone(site, tokens))
    assert_no_page_is_held(site.prefill, site.decode)


def test_more_requests_than_prefill_has_pages_for(site):
    prompts = [prompt(500 + 130 * at, seed=20 + at) for at in range(8)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(site.router.complete, prompts))
    for answer, tokens in zip(answers, prompts, strict=True):
        assert_same_output(answer, alone(site, tokens))
    assert_no_page_is_held(site.prefill, site.decode)


def test_the_right_id_with_another_prompt_gets_nothing_and_ends_nothing(site):
    (first, second), tokens, other = legs(site), prompt(300, seed=8), prompt(300, seed=9)
    site.prefill.offer(tokens, **first)
    before = site.decode.metric("kvferry_bytes_total")
    assert_same_output(site.decode.complete(other, **second), alone(site, other))
    assert site.decode.metric("kvferry_bytes_total") == before and site.prefill.holds_pages()
    assert_same_output(site.decode.complete(tokens, **second), alone(site, tokens))
    assert site.decode.metric("kvferry_bytes_total") > before
    assert_no_page_is_held(site.prefill, site.decode)


def test_when_decode_refuses_or_needs_no_cache_prefill_frees_its_pages(site):
    with pytest.raises(urllib.error.HTTPError, match="400"):
        site.router.complete(prompt(1950, seed=10))
    assert_no_page_is_held(site.prefill, site.decode)
    site.router.complete(prompt(300, seed=11), prompt_logprobs=1)
    assert_no_page_is_held(site.prefill, site.decode)


def test_when_prefill_never_gets_the_request_decode_computes_it(site):
    tokens = prompt(300, seed=12)
    assert_same_output(
        site.decode.complete(tokens, timeout=30, **legs(site)[1]), alone(site, tokens)
    )


@pytest.mark.parametrize("delay", [0.02, 0.1, 0.25])
def test_when_prefills_or_both_legs_are_cut_off_nothing_is_wrong_or_kept(site, delay):
    (first, second), tokens = legs(site), prompt(1800, seed=int(delay * 1000))
    with ThreadPoolExecutor() as threads:
        threads.submit(site.prefill.offer, tokens, timeout=delay, **first)
        assert_same_output(site.decode.complete(tokens, timeout=30, **second), alone(site, tokens))
        (first, second), tokens = legs(site), tokens[::-1]
        threads.submit(site.prefill.offer, tokens, **first)
        threads.submit(site.decode.complete, tokens, timeout=delay + 0.05, **second)
    assert_no_page_is_held(site.prefill, site.decode)


def test_decode_outlives_a_prefill_server_that_dies_midway(site):
    """The last test, since it leaves no prefill server."""
    (first, second), tokens = legs(site), prompt(1800, seed=13)
    site.prefill.offer(tokens, **first)
    site.prefill.signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(site.decode.complete, tokens, **second)
        time.sleep(0.5)
        site.prefill.signal(signal.SIGKILL)
        assert_same_output(waiting.result(), alone(site, tokens))
    # The router goes on naming the dead engine.
    assert_same_output(
        site.decode.complete(tokens[::-1], **legs(site)[1]), alone(site, tokens[::-1])
    )
    eventually("its pages are free", lambda: not site.decode.holds_pages())
