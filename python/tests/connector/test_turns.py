"""Conversations under vLLM's real scheduler. The stand-in fails if it reads a wrong token."""

import random
import time

import pytest
from processes import prompt

pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")

from kvferry._serving import turns
from stand_in import (
    ASK,
    BLOCK,
    StandIn,
    both_at_once,
    identity_of,
    one_after_the_other,
    pair,
    run,
    settle,
)
from vllm.v1.request import RequestStatus

SETTINGS = {"stream": True, "lease_s": 600}
ANSWER = 150


@pytest.fixture(scope="module")
def model(unloaded):
    return unloaded()


class Site:
    """Two prefill servers whose policy would fail a request with its load, and a decode server."""

    def __init__(self, model, kinds=("full",), blocks=400, **on_decode):
        self.prefill = [StandIn(model, kinds, SETTINGS, policy="fail") for _ in range(2)]
        self.decode = StandIn(model, kinds, SETTINGS | on_decode, blocks)
        self.all = [*self.prefill, self.decode]
        self.identities = [identity_of(it, self.decode) for it in self.prefill]
        # Each now has heard from decode, so it waits only for the prompts that have a mark.
        for at in 0, 1:
            self.turn(at, prompt(100, f"warm {at}"), 1)
        for server in self.all:
            server.counted.clear()

    def begin(self, at, tokens, answer=ANSWER, **more):
        return both_at_once(
            self.prefill[at], self.decode, self.identities[at], tokens, answer, **more
        )

    def turn(self, at, tokens, answer=ANSWER, **more):
        """The prompt tokens that each server computed."""
        asked, answered = self.begin(at, tokens, answer, **more)
        settle(*self.all)
        assert asked in self.prefill[at].answers and answered in self.decode.answers
        assert not any(server.failed for server in self.all)
        return self.prefill[at].computed[asked], self.decode.computed[answered]

    def first_turn(self, seed, **more):
        """The conversation so far."""
        tokens = prompt(300, seed)
        assert self.turn(0, tokens, **more) in ((300, 1), (299, 1))
        return tokens + [7] * ANSWER


@pytest.fixture(autouse=True)
def slow_model(monkeypatch):
    """The stand-in computes faster than any link."""
    init = turns.Turns.__init__

    def with_slow_model(self, *args):
        init(self, *args)
        self._compute.add(10**9, 10**7)

    monkeypatch.setattr(turns.Turns, "__init__", with_slow_model)


@pytest.mark.parametrize("kinds", [["full"], ["latent"]], ids=str)
def test_each_turns_new_tokens_are_computed_once_wherever_it_goes(model, kinds):
    site, rng = Site(model, kinds), random.Random(1)
    history = site.first_turn(1)
    for turn, new in enumerate([20, 200, 90, 1, 130, 40]):
        history += prompt(new, turn)
        on_prefill, on_decode = site.turn(rng.randrange(2), history)
        assert new <= on_prefill + on_decode <= new + BLOCK + 1
        assert on_prefill == 0 if new <= 40 else on_decode == 1
        history += [7] * ANSWER
    assert site.decode.counted == {"requests,loaded,": 4, "requests,local,short": 3}
    assert {series for it in site.prefill for series in it.counted} == {"returned_tokens"}


def test_a_request_that_prefill_ends_leaves_nothing_in_its_prefix_cache(model):
    site = Site(model)
    history = site.first_turn(2) + prompt(20, 3)
    assert site.turn(1, history)[0] == 0
    alone = site.prefill[1].add("alone", history, None)
    settle(*site.all)
    assert site.prefill[1].computed[alone] == len(history)


@pytest.mark.parametrize("kinds", [["full", "window"], ["full", "ring"]], ids=str)
def test_a_cache_that_forgets_tokens_does_not_return(model, kinds):
    site = Site(model, kinds)
    history = site.first_turn(4) + prompt(200, 5)
    assert site.turn(1, history)[0] >= len(history) - 1
    assert site.turn(1, prompt(30, 6)) == (0, 30)


def test_a_first_turn_waits_for_no_decode_server_and_a_later_one_holds_up_no_other(model):
    site = Site(model)
    history, prefill = site.first_turn(7) + prompt(200, 8), site.prefill[1]
    later, first = site.begin(1, history)[0], site.begin(1, prompt(150, 9))[0]
    prefill.step()
    prefill.step()
    assert (prefill.computed[later], prefill.computed[first]) == (0, 150)
    # Decode stays silent.
    run([prefill], lambda: later in prefill.answers)
    assert prefill.computed[later] == len(history)
    settle(*site.all)


def test_prefill_stops_when_decodes_word_comes_late(model):
    site = Site(model)
    history, prefill = site.first_turn(10), site.prefill[1]
    history += prompt(900, 11)
    site.turn(0, history)
    asked, _ = site.begin(1, [*history, 7])
    run([prefill], lambda: prefill.computed[asked])
    site.decode.step()
    time.sleep(0.2)
    settle(*site.all)
    assert prefill.computed[asked] == prefill.counted["recomputed_tokens,not_pulled"] <= 600
    assert not prefill.failed


def test_over_a_link_that_is_slower_than_computing_no_prefix_is_pulled(model):
    site = Site(model)
    planner = site.prefill[1].scheduler.connector._scheduler._turns
    assert site.turn(1, site.first_turn(12) + prompt(200, 13))[0] < 220
    planner._compute.add(10**15, 1)
    history = site.first_turn(14) + prompt(200, 15)
    assert site.turn(1, history)[0] == len(history)
    assert site.prefill[1].counted["recomputed_tokens,not_pulled"] == 448


@pytest.mark.parametrize("fault", ["dies", "evicts"])
def test_prefill_computes_a_prefix_that_fails_to_return(model, fault):
    site = Site(model)
    history, prefill = site.first_turn(16) + prompt(200, 17), site.prefill[1]
    asked, _ = site.begin(1, history)
    site.decode.step()
    run([prefill], lambda: prefill.scheduler.connector._scheduler._turns.holding(asked))
    if fault == "dies":
        site.decode.worker.shutdown()
    else:
        decode = site.decode.scheduler.connector._scheduler
        decode._prefixes.make_room(10**6, decode._metadata)
        site.decode.step()
        for cache in site.decode._caches.values():
            cache.fill_(-1)
    run([prefill], lambda: asked in prefill.answers)
    assert prefill.computed[asked] == len(history) and not prefill.failed


@pytest.mark.parametrize(("codec", "hit"), [("raw", True), ("int8", False)])
def test_only_exact_pages_enter_prefills_prefix_cache(model, codec, hit, monkeypatch):
    # The stand-in's pages are integers, which move exactly on one host.
    monkeypatch.setattr("kvferry.Layout.check_codec", lambda *_: None)
    site = Site(model, codec=codec)
    history = site.first_turn(18) + prompt(200, 19)
    assert site.turn(1, history)[0] < 220
    alone = site.prefill[1].add("alone", history, None)
    settle(*site.all)
    assert (
        site.prefill[1].computed[alone] <= BLOCK
        if hit
        else site.prefill[1].computed[alone] == len(history)
    )


def test_a_prefix_does_not_return_under_another_salt(model):
    site = Site(model, announce_s=0.5)
    history = site.first_turn(20, cache_salt="a") + prompt(200, 21)
    assert site.turn(1, history, cache_salt="b") == (len(history), 1)


def test_aborts_at_any_step_and_too_few_pages_leave_no_wrong_token_and_no_page(model):
    site, rng = Site(model, blocks=90), random.Random(2)
    for seed in range(12):
        histories = [
            site.first_turn(f"{seed} {it}") + prompt(rng.choice([9, 200]), it) for it in range(3)
        ]
        begun = [(at := rng.randrange(2), *site.begin(at, it, 3)) for it in histories]
        for _ in range(rng.randrange(1, 14)):
            rng.choice(site.all).step()
        at, asked, answered = begun.pop(rng.randrange(3))
        site.prefill[at].scheduler.finish_requests(asked, RequestStatus.FINISHED_ABORTED)
        if seed % 2:
            site.decode.scheduler.finish_requests(answered, RequestStatus.FINISHED_ABORTED)
        settle(*site.all)
        assert all(it[2] in site.decode.answers for it in begun)
    site.decode.step()
    assert not any(server.failed for server in site.all)
    assert (
        sum(n for series, n in site.decode.counted.items() if series.startswith("requests")) == 72
    )


@pytest.mark.parametrize("at_once", [False, True])
def test_the_samples_of_a_prompt_share_one_transfer(model, at_once):
    prefill, decode = pair(model, stream=at_once)
    identity, tokens, apis = (
        identity_of(prefill, decode),
        prompt(500, 22),
        [f"{n}_chatcmpl-" for n in range(3)],
    )
    asked, before = [prefill.add("x", tokens, ASK, api=it) for it in apis], decode.loaded_tokens
    params = {"do_remote_prefill": True, "remote_engine_id": identity, "remote_request_id": "x"}
    if not at_once:
        run([prefill], lambda: all(it in prefill.answers for it in asked))
        params = prefill.answers[asked[0]]
    samples = [decode.add("x", tokens, params, 3, api=it) for it in apis]
    settle(prefill, decode)
    assert decode.loaded_tokens - before == 500 and [decode.computed[it] for it in samples] == [
        1,
        4,
        4,
    ]
    assert decode.counted["requests,local,sample"] == 2


def test_the_responses_api_gets_its_cache_though_each_server_makes_up_an_id(model):
    prefill, decode = pair(model)
    params = {
        "do_remote_prefill": True,
        "remote_request_id": "x",
        "remote_engine_id": identity_of(prefill, decode),
    }
    prefill.add("a1", prompt(300, 23), ASK, api="resp_")
    answered = decode.add("b2", prompt(300, 23), params, api="resp_")
    settle(prefill, decode)
    assert decode.computed[answered] == 1


def test_every_way_of_computing_a_prompt_on_decode_is_counted(model):
    prefill, decode = pair(model, announce_s=0.2)
    identity = identity_of(prefill, decode)
    decode.counted.clear()
    named = {"do_remote_prefill": True, "remote_engine_id": identity, "remote_request_id": "x"}
    decode.add("x", prompt(100, 24), named)
    decode.add("y", prompt(200, 25), named)
    decode.add("z", prompt(300, 26), None)
    decode.scheduler.finish_requests(
        decode.add("w", prompt(9, 1), None), RequestStatus.FINISHED_ABORTED
    )
    both_at_once(prefill, decode, identity, prompt(400, 27), prompt_logprobs=1)
    one_after_the_other(prefill, decode, prompt(50, 28), second={"cache_salt": "other"})
    faults = "not_announced", "bad_parameters", "no_parameters", "other_prompt"
    assert decode.counted == {
        **{f"requests,fell_back,{it}": 1 for it in faults},
        "requests,local,prompt_logprobs": 1,
        "requests,aborted,": 1,
        "recomputed_tokens,fell_back": 350,
        "recomputed_tokens,prompt_logprobs": 400,
    }


def test_a_load_that_fails_its_request_is_counted_with_its_reason(model):
    prefill, decode = (
        StandIn(model, ["full"], {"lease_s": 0.01}),
        StandIn(model, ["full"], {}, policy="fail"),
    )
    asked = prefill.add("x", prompt(100, 29), ASK)
    settle(prefill)
    decode.add("x", prompt(100, 29), prefill.answers[asked])
    settle(decode)
    assert decode.counted == {"requests,failed,lease_expired": 1}
