"""The connector under vLLM's real scheduler, step by step. CI runs this on the newest vLLM too."""

import random
import time

import pytest
from processes import prompt

pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")

from kvferry.vllm import _internals
from stand_in import (
    ASK,
    both_at_once,
    configure,
    identity_of,
    one_after_the_other,
    pair,
    run,
    settle,
)
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.request import RequestStatus

KINDS = [["full"], ["latent"], ["full", "window"], ["full", "state"], ["full", "ring"]]


@pytest.fixture(scope="module")
def model(unloaded):
    return unloaded()


def landed(decode):
    """About how many tokens its first layer has."""
    return int(next(iter(decode._caches.values()))[..., 0].count_nonzero())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kinds", KINDS, ids=str)
def test_decode_computes_only_the_last_token(model, kinds, stream):
    servers = pair(model, kinds, stream)
    for length in [2, 16, 17, 54, 55, 56, 128, 129, 401]:
        assert one_after_the_other(*servers, prompt(length, seed=length))[0] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_window_moves_into_larger_pages(model, stream):
    servers = pair(model, ["full", "window"], stream, decode_block=48)
    for length in range(100, 150):
        assert one_after_the_other(*servers, prompt(length, seed=length))[0] == 1


@pytest.mark.parametrize("kinds", KINDS, ids=str)
def test_pages_land_before_prefill_ends(model, kinds):
    prefill, decode = pair(model, kinds)
    asked, loaded = both_at_once(prefill, decode, identity_of(prefill, decode), prompt(900, seed=1))
    run([prefill], lambda: prefill.computed[asked] >= 400)
    run([decode], lambda: landed(decode) >= 400)
    assert prefill.computed[asked] == 400
    settle(prefill, decode)
    assert decode.computed[loaded] == 1


def test_decode_takes_no_page_while_prefill_queues_the_request(model):
    prefill, decode = pair(model, blocks=70)
    identity = identity_of(prefill, decode)
    prefill.add("hog", prompt(900, seed=1), None, new_tokens=100)
    _, loaded = both_at_once(prefill, decode, identity, prompt(600, seed=2))
    for _ in range(50):
        prefill.step()
        decode.step()
    assert decode.scheduler.kv_cache_manager.usage == 0
    settle(prefill, decode)
    assert decode.computed[loaded] == 1


@pytest.mark.parametrize("kinds", KINDS[::2] + KINDS[3:], ids=str)
def test_aborts_and_preemptions_at_any_step_leave_no_wrong_token_and_no_page(model, kinds):
    prefill, decode = pair(model, kinds)
    identity, rng, outcomes = identity_of(prefill, decode), random.Random(1), set()
    for seed in range(60):
        asked, loaded = both_at_once(prefill, decode, identity, prompt(700, seed))
        for _ in range(rng.randrange(1, 9)):
            rng.choice([prefill, decode]).step()
        fault = rng.choice(["prefill leaves", "decode leaves", "preempted"])
        if fault == "preempted" and asked not in prefill.answers:
            prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
            prefill.add("other", prompt(700, -1 - seed), None)
        elif fault != "preempted":
            server, id = (prefill, asked) if fault == "prefill leaves" else (decode, loaded)
            server.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)
        settle(prefill, decode)
        if fault != "decode leaves":
            assert loaded in decode.answers
            outcomes.add((fault, decode.computed[loaded] == 1))
    assert {("preempted", True), ("prefill leaves", False)} <= outcomes
    assert ("preempted", False) not in outcomes


@pytest.mark.parametrize("stream", [False, True])
def test_a_half_filled_block_of_a_window_is_no_prefix_hit(model, stream):
    prefill, decode = pair(model, ["full", "window"], stream, decode_block=48)
    for length in range(97, 200, 3):
        tokens = prompt(length, seed=length)
        assert one_after_the_other(prefill, decode, tokens)[0] == 1
        for shared in range(48, length, 48):
            decode.add("alone", tokens[:shared] + prompt(9, seed=shared), None)
            settle(decode)  # The stand-in fails if it reads a token that was never loaded.


@pytest.mark.parametrize("kinds", [["full"], ["full", "state"]], ids=str)
def test_pages_that_were_cleared_before_a_preemption_was_told_are_loaded_again(
    model, monkeypatch, kinds
):
    monkeypatch.setattr(_internals, "clears_pages_before_telling_of_preemption", lambda _: True)
    prefill, decode = pair(model, kinds)
    asked, loaded = both_at_once(prefill, decode, identity_of(prefill, decode), prompt(900, seed=1))
    run([prefill], lambda: prefill.computed[asked] >= 400)
    prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
    for cache in prefill._caches.values():
        cache.fill_(-1)
    run([decode], lambda: landed(decode) >= 400)
    settle(prefill, decode)
    assert decode.computed[loaded] == 1


def test_a_prefill_may_outlast_the_timeout_and_one_step_the_lease(model):
    prefill, decode = pair(model, timeout_s=2, lease_s=0.4)
    asked, loaded = both_at_once(
        prefill, decode, identity_of(prefill, decode), prompt(1100, seed=1)
    )
    for step in range(5):
        run([prefill], lambda step=step: prefill.computed[asked] > 200 * step)
        # At first nobody holds a claim.
        pause = time.monotonic() + 0.7
        run([decode] * (step > 0), lambda pause=pause: time.monotonic() > pause)
    settle(prefill, decode)
    assert decode.computed[loaded] == 1


def test_a_request_that_is_queued_beyond_the_lease_keeps_its_offer(model):
    prefill, decode = pair(model, stream=False, lease_s=0.5)
    hogs = [decode.add("hog", prompt(1500, seed), None, new_tokens=500) for seed in (1, 2)]
    run([decode], lambda: all(decode.computed[it] == 1500 for it in hogs))
    asked = prefill.add("a", prompt(600, seed=3), ASK)
    run([prefill], lambda: asked in prefill.answers)
    loaded, until = (
        decode.add("a", prompt(600, seed=3), prefill.answers[asked]),
        time.monotonic() + 1.5,
    )
    while time.monotonic() < until:
        prefill.step()
        decode.step()
        time.sleep(0.02)
    assert not decode.loaded_tokens
    decode.scheduler.finish_requests(hogs, RequestStatus.FINISHED_ABORTED)
    settle(prefill, decode)
    assert decode.computed[loaded] == 1


def test_a_load_that_has_failed_writes_no_more(model):
    prefill, decode = pair(model, timeout_s=0.3)
    asked, loaded = both_at_once(prefill, decode, identity_of(prefill, decode), prompt(900, seed=1))
    run([prefill], lambda: prefill.computed[asked])
    run([decode], lambda: loaded in decode.answers)
    assert decode.computed[loaded] == 900
    for cache in decode._caches.values():
        cache.zero_()
    settle(prefill, decode)
    assert not any(cache.any() for cache in decode._caches.values())


def test_an_abort_in_prefills_queue_is_no_start(model):
    prefill, decode = pair(model, blocks=70)
    identity = identity_of(prefill, decode)
    prefill.add("hog", prompt(900, seed=1), None, new_tokens=100)
    asked, loaded = both_at_once(prefill, decode, identity, prompt(600, seed=2))
    before = decode.loaded_tokens
    for _ in range(10):
        prefill.step()
        decode.step()
    prefill.scheduler.finish_requests(asked, RequestStatus.FINISHED_ABORTED)
    settle(prefill, decode)
    assert (decode.computed[loaded], decode.loaded_tokens) == (600, before)


def test_wrong_settings_end_the_start_in_one_line_before_any_model_loads(model):
    transfer = KVTransferConfig(
        kv_connector="KvferryConnector",
        kv_connector_module_path="kvferry.vllm",
        kv_role="kv_both",
        kv_connector_extra_config={"lease": 5},
    )
    with pytest.raises(SystemExit, match="^error: kvferry has no setting 'lease'"):
        configure(
            EngineArgs(model=str(model), skip_tokenizer_init=True, kv_transfer_config=transfer)
        )
