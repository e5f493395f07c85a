"""Differing tensor-parallel degrees, and what can go wrong, on a small generated model."""

import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import eventually, prompt, running
from servers import assert_no_page_is_held, assert_same_output, vllm

LEASE_S = 3
BLOCKS = 48


@pytest.fixture(scope="module")
def pair(saved, tmp_path_factory):
    """A server of two ranks, and a server of one with few pages."""
    model, logs = saved("llama"), tmp_path_factory.mktemp("faults")
    # Over TCP, since on one host a load needs no help from a prefill server that is stopped.
    connector = {"kv_connector_extra_config": {"lease_s": LEASE_S, "same_host": False}}
    flags = "--dtype float32 --max-model-len 1400 --no-enable-prefix-caching"
    wide = vllm(model, logs / "wide.log", f"{flags} --tensor-parallel-size 2", connector)
    narrow = vllm(
        model, logs / "narrow.log", f"{flags} --num-gpu-blocks-override {BLOCKS}", connector
    )
    with running(wide, narrow):
        yield wide, narrow


def assert_hands_over(prefill, decode, tokens, **more):
    before = decode.prompt_tokens("external_kv_transfer")
    split = decode.complete(tokens, kv_transfer_params=prefill.offer(tokens), **more)
    assert decode.prompt_tokens("external_kv_transfer") - before >= len(tokens) - 1
    assert_same_output(split, decode.complete(tokens, **more))


def test_heads_are_gathered_and_split_between_differing_degrees(pair):
    for prefill, decode in pair, pair[::-1]:
        for length in 7, 32, 33, 700:
            assert_hands_over(prefill, decode, prompt(length, seed=length))
    assert_no_page_is_held(*pair)


@pytest.mark.parametrize("samples", [1, 2, 4])
@pytest.mark.parametrize("count", [1, 3])
def test_every_sample_of_every_prompt_gets_its_cache(pair, samples, count):
    prefill, decode = pair
    expired = prefill.metric("kvferry_expired_offers_total")
    for seed in range(4):
        prompts = [prompt(40 + 30 * at, seed=10 * seed + at) for at in range(count)]
        how = {"n": samples, "temperature": 1, "top_k": 1}
        params, before = prefill.offer(prompts, **how), decode.prompt_tokens("external_kv_transfer")
        split = decode.complete(prompts, kv_transfer_params=params, **how)
        moved = decode.prompt_tokens("external_kv_transfer") - before
        assert moved >= samples * sum(len(it) - 1 for it in prompts)
        assert_same_output(split, decode.complete(prompts, **how))
    assert_no_page_is_held(*pair)
    assert prefill.metric("kvferry_expired_offers_total") == expired


def test_a_cache_with_another_salt_is_not_taken(pair):
    prefill, decode = pair
    tokens, before = prompt(70, seed=11), decode.prompt_tokens("external_kv_transfer")
    decode.complete(
        tokens, kv_transfer_params=prefill.offer(tokens, cache_salt="a"), cache_salt="b"
    )
    assert decode.prompt_tokens("external_kv_transfer") == before
    decode.complete(
        tokens, kv_transfer_params=prefill.offer(tokens, cache_salt="a"), cache_salt="a"
    )
    assert decode.prompt_tokens("external_kv_transfer") >= before + 69


def test_two_live_requests_with_one_client_id_stay_apart(pair):
    prefill, decode = pair
    prompts = [prompt(50, seed) for seed in (1, 2)]
    offers = [prefill.offer(tokens, request_id="same") for tokens in prompts]
    for tokens, offer in list(zip(prompts, offers, strict=True))[::-1]:
        split = decode.complete(tokens, kv_transfer_params=offer, request_id="another")
        assert_same_output(split, decode.complete(tokens))


def test_a_request_that_decode_refuses_frees_prefills_pages_before_the_lease_ends(pair):
    prefill, decode = pair
    tokens, expired = prompt(100, seed=3), prefill.metric("kvferry_expired_offers_total")
    with pytest.raises(urllib.error.HTTPError, match="400"):
        decode.complete(tokens, max_tokens=10**6, kv_transfer_params=prefill.offer(tokens))
    assert_no_page_is_held(*pair)
    assert prefill.metric("kvferry_expired_offers_total") == expired


def test_a_decode_worker_that_never_comes_or_comes_late_frees_the_pages(pair):
    prefill, decode = pair
    tokens, expired = prompt(100, seed=4), prefill.metric("kvferry_expired_offers_total")
    offer = prefill.offer(tokens)
    eventually("the lease ends", lambda: prefill.metric("kvferry_expired_offers_total") > expired)
    assert_no_page_is_held(prefill)
    with pytest.raises(urllib.error.HTTPError, match="500"):
        decode.complete(tokens, kv_transfer_params=offer)
    assert_no_page_is_held(decode)


def test_preempted_requests_give_the_same_output_and_leak_nothing(pair):
    prefill, decode = pair
    prompts = [prompt(280, seed) for seed in range(10, 15)]

    def split(tokens):
        return decode.complete(tokens, max_tokens=200, kv_transfer_params=prefill.offer(tokens))

    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(split, prompts))
    assert decode.metric("num_preemptions_total") > 0
    for answer, tokens in zip(answers, prompts, strict=True):
        assert_same_output(answer, decode.complete(tokens, max_tokens=200))
    assert_no_page_is_held(*pair)


def test_malformed_or_foreign_parameters_are_never_decoded_from(pair):
    prefill, decode = pair
    tokens = prompt(70, seed=6)
    expected, before = decode.complete(tokens), decode.prompt_tokens("external_kv_transfer")
    good = prefill.offer(tokens)
    for params in [
        prefill.offer(prompt(70, seed=7)),
        {"do_remote_prefill": True},
        good | {"remote_num_tokens": "70"},
        good | {"remote_num_tokens": 10**12},
        good | {"kvferry": good["kvferry"] | {"workers": [[None]]}},
        good | {"kvferry": good["kvferry"] | {"key": 5}},
    ]:
        assert_same_output(decode.complete(tokens, kv_transfer_params=params), expected)
    assert decode.prompt_tokens("external_kv_transfer") == before
    assert_no_page_is_held(*pair)


def test_an_abort_during_a_load_does_not_wait_for_a_stopped_prefill_server(pair):
    prefill, decode = pair
    tokens = prompt(300, seed=8)
    offer = prefill.offer(tokens)
    prefill.signal(signal.SIGSTOP)
    try:
        with ThreadPoolExecutor() as threads:
            hung = threads.submit(decode.complete, tokens, timeout=4, kv_transfer_params=offer)
            eventually("the load has its pages", decode.holds_pages)
            decode.complete(prompt(10, seed=9))
            assert isinstance(hung.exception(), OSError)
        eventually("the pages are free", lambda: not decode.holds_pages(), 20)
    finally:
        prefill.signal(signal.SIGCONT)
    assert_no_page_is_held(prefill)
    assert_hands_over(prefill, decode, tokens)


def test_the_decode_server_outlives_a_prefill_server_killed_in_mid_request(pair):
    """The last test, since it leaves no prefill server."""
    prefill, decode = pair
    tokens = prompt(300, seed=10)
    expected, failed = decode.complete(tokens), decode.metric("kvferry_failed_loads_total")
    offers = [prefill.offer(tokens), prefill.offer(tokens)]
    prefill.signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(decode.complete, tokens, kv_transfer_params=offers[0])
        eventually("the load has its pages", decode.holds_pages)
        prefill.signal(signal.SIGKILL)
        assert loading.exception().code == 500
    with pytest.raises(urllib.error.HTTPError, match="500"):
        decode.complete(tokens, kv_transfer_params=offers[1])
    assert_same_output(decode.complete(tokens), expected)
    assert decode.metric("kvferry_failed_loads_total") == failed + 2
    assert_no_page_is_held(decode)
