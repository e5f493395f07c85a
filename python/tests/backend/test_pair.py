"""One real pair behind sglang-router, against a single server. The tests run in order."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest
from operating import assert_every_query_finds_series, doctor
from processes import eventually, prompt, running
from sglang_servers import assert_no_page_is_held, assert_same_answer, room_at, router, sglang

FLAGS = "--dtype float32"
DECODE_FLAGS = f"{FLAGS} --disaggregation-decode-enable-radix-cache"
background = ThreadPoolExecutor(8).submit


@pytest.fixture(scope="module")
def pair(saved, tmp_path_factory):
    model, logs = saved("llama"), tmp_path_factory.mktemp("logs")
    settings = {"same_host": False, "peer_timeout_s": 60, "timings_file": str(logs / "timings")}

    def start(role, ports=None):
        flags = DECODE_FLAGS if role == "decode" else FLAGS
        server = sglang(model, logs / str(role), role, flags, settings, ports=ports)
        stack.callback(server.stop)
        return server

    with contextlib.ExitStack() as stack:
        servers = start("prefill"), start("decode"), start(None)
        prefill, decode, single = stack.enter_context(running(*servers))
        (front,) = stack.enter_context(running(router([prefill], [decode], logs / "router")))
        yield SimpleNamespace(
            prefill=prefill, decode=decode, single=single, front=front, start=start, logs=logs
        )


@contextlib.contextmanager
def frozen(server):
    server.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.signal(signal.SIGCONT)


def error_of(answer, within=10):
    with pytest.raises(HTTPError) as refusal:
        answer.result(within)
    return refusal.value.read().decode()


def allocated_on_decode(pair, tokens, **more):
    """Decode has the request, and has told prefill so. Prefill does not have it."""
    body = room_at(pair.prefill) | more
    if isinstance(tokens[0], list):
        body = {name: [it] * len(tokens) for name, it in body.items()}
        body["bootstrap_room"] = [room_at(pair.prefill)["bootstrap_room"] for _ in tokens]
    answer = background(pair.decode.generate, tokens, **body)
    eventually("decode allocates", pair.decode.holds_pages, 20)
    time.sleep(0.2)
    return answer, body


def assert_it_serves(pair, seed):
    tokens, room = prompt(300, seed), room_at(pair.prefill)
    prefilled = background(pair.prefill.generate, tokens, **room)
    assert_same_answer(pair.decode.generate(tokens, **room), pair.single.generate(tokens))
    prefilled.result()
    assert_no_page_is_held(pair.prefill, pair.decode)


@pytest.mark.parametrize("length", [1, 2, 255, 256, 257, 1000])
def test_answers_and_log_probabilities_equal_a_single_servers(pair, length):
    tokens, asked = prompt(length, length), {"top_logprobs_num": 3, "logprob_start_len": 0}
    before = pair.decode.metric("kvferry_bytes_total")
    got, expected = (it.generate(tokens, **asked) for it in (pair.front, pair.single))
    assert_same_answer(got, expected)
    for name in "input_token_logprobs", "output_top_logprobs":
        ours, theirs = (it["meta_info"][name] for it in (got, expected))
        if name == "output_top_logprobs":
            ours, theirs = ours[0], theirs[0]
        assert [it[1] for it in ours] == [it[1] for it in theirs]
        assert [it[0] or 0 for it in ours] == pytest.approx([it[0] or 0 for it in theirs], abs=1e-3)
    # Decode may hold a token or two of the start.
    assert length - 3 <= (pair.decode.metric("kvferry_bytes_total") - before) / 4096 <= length


def test_only_what_decode_lacks_is_moved_and_the_timings_file_says_so(pair):
    first = prompt(600, 1)
    pair.front.generate(first)
    longer = first + prompt(100, 2)
    answer = pair.front.generate(longer)
    assert_same_answer(answer, pair.single.generate(longer))

    def last_row():
        return json.loads((pair.logs / "timings").read_text().splitlines()[-1])

    eventually("the row is written", lambda: last_row()["req_ids"] == [answer["meta_info"]["id"]])
    row = last_row()
    assert 92 <= row["input_tokens_est"] == row["total_bytes"] / 4096 <= 100
    assert (row["transport"], row["layout"]) == ("tcp", "streamed")


def test_many_requests_at_once_outgrow_both_pools(pair):
    prompts = [prompt(400 + 70 * n, 100 + n) for n in range(8)] * 2
    for answer, tokens in [(background(pair.front.generate, it), it) for it in prompts]:
        assert_same_answer(answer.result(), pair.single.generate(tokens))
    assert_no_page_is_held(pair.prefill, pair.decode)


@pytest.mark.parametrize(
    ("case", "length"),
    [("repeated", 200), ("recomputed", 200), ("recomputed", 1800), ("twins", 100)],
)
def test_pages_that_the_radix_cache_swaps_out_are_not_read_after_their_reuse(pair, case, length):
    """Decode stands still while prefill computes the request, and then overwrites all free pages."""
    tokens = prompt(length, f"{case} {length}")
    if case != "twins":
        pair.prefill.generate(tokens, 1)
    asked = [tokens, tokens] if case == "twins" else tokens
    more = {"logprob_start_len": 0} if case == "recomputed" else {}
    answer, body = allocated_on_decode(pair, asked, **more)
    with frozen(pair.decode):
        prefilled = background(pair.prefill.generate, asked, **body)
        eventually("prefill computes it", pair.prefill.holds_pages, 20)
        for seed in range(6):
            pair.prefill.generate(prompt(1000, f"{case} {length} {seed}"), 1)
    for got in answer.result() if case == "twins" else [answer.result()]:
        assert_same_answer(got, pair.single.generate(tokens))
        cached = got["meta_info"]["cached_tokens"]
        assert cached == length - 1 if case == "repeated" else cached < 3
    prefilled.result()
    assert_no_page_is_held(pair.prefill, pair.decode)


@pytest.mark.parametrize("other", [{"input_ids": prompt(50, 8)}, {"cache_salt": "other"}])
def test_another_prompt_in_the_same_room_gets_no_cache(pair, other):
    before = pair.decode.metric("kvferry_failed_loads_total")
    answer, body = allocated_on_decode(pair, prompt(50, 7))
    prefilled = background(pair.prefill.generate, prompt(50, 7), **body | other)
    assert "differ in prompt" in error_of(answer) and "differ in prompt" in error_of(prefilled)
    assert pair.decode.metric("kvferry_failed_loads_total") == before + 1
    assert_no_page_is_held(pair.prefill, pair.decode)


def test_a_bootstrap_port_of_something_else_is_named(pair):
    body = room_at(pair.prefill) | {"bootstrap_port": pair.single.port}
    assert "not the bootstrap port" in error_of(background(pair.decode.generate, [5], **body))


@pytest.mark.parametrize("left", ["prefill", "decode"])
def test_when_a_client_leaves_one_server_both_let_go(pair, left):
    tokens = prompt(700, left)
    if left == "prefill":
        other, body = allocated_on_decode(pair, tokens)
        with frozen(pair.decode):
            with pytest.raises(TimeoutError):
                pair.prefill.generate(tokens, timeout=1.5, **body)
            assert_no_page_is_held(pair.prefill)
    else:
        body = room_at(pair.prefill)
        with pytest.raises(TimeoutError):
            pair.decode.generate(tokens, timeout=1, **body)
        assert_no_page_is_held(pair.decode)
        other = background(pair.prefill.generate, tokens, **body)
    with contextlib.suppress(HTTPError):
        assert other.result(10)["meta_info"]["finish_reason"]["type"] == "abort"
    assert_it_serves(pair, f"after {left}")


def test_a_retracted_request_gets_its_cache_again(pair):
    tokens, before = prompt(100, 9), pair.decode.metric("kvferry_transfer_seconds_count")
    answer = background(pair.front.generate, tokens, 400)
    eventually("it loads", lambda: pair.decode.metric("kvferry_transfer_seconds_count") > before)
    pair.decode.call("/pause_generation", {"mode": "retract"})
    pair.decode.call("/continue_generation", {"torch_empty_cache": False})
    assert_same_answer(answer.result(60), pair.single.generate(tokens, 400))
    assert pair.decode.metric("kvferry_transfer_seconds_count") == before + 2
    assert_no_page_is_held(pair.prefill, pair.decode)


def test_bench_measures_the_pair(pair, tmp_path):
    command = [sys.executable, "-m", "kvferry", "bench", "--tokens", "16,300", "--repeat", "2"]
    command += ["--prefill", pair.prefill.url, "--decode", pair.decode.url]
    subprocess.run([*command, "--out", tmp_path / "out.json"], check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert sorted(it["total_bytes"] // 4096 for it in rows) == [16, 16, 300, 300]
    assert all(0 < it["rx_total_s"] < it["ttft_s"] and it["transport"] == "tcp" for it in rows)


def test_doctor_finds_the_pair_fit_and_not_the_other_way_round(pair):
    found = doctor(pair.prefill, pair.decode)
    assert found["fit"] and "over tcp" in found["cache"]
    assert "of 8 tokens" in found["answer"] and "by up to 0.00" in found["answer"]
    assert "agree" in found["settings"]
    found = doctor(pair.decode, pair.prefill)
    assert not found["fit"] and "--disaggregation-mode prefill" in found["cache"]


def test_the_dashboard_and_the_alerts_find_their_series(pair, tmp_path):
    assert_every_query_finds_series([pair.prefill, pair.decode], tmp_path)
    assert pair.decode.metric("kvferry_requests_total", '"failed"', '"other_prompt"') == 2


def test_weights_that_were_replaced_on_one_server_get_no_cache(pair):
    def update(server, **named):
        model = json.loads(server.call("/model_info"))["model_path"]
        server.call("/update_weights_from_disk", {"model_path": model} | named)

    for server, named in (
        (pair.prefill, {}),
        (pair.decode, {}),
        (pair.decode, {"weight_version": "2"}),
    ):
        update(server, **named)
        answer, body = allocated_on_decode(pair, prompt(20, 3))
        error_of(background(pair.prefill.generate, prompt(20, 3), **body))
        assert "weight_version" in error_of(answer)
    update(pair.prefill, weight_version="2")
    assert_it_serves(pair, "after the update")


@pytest.mark.parametrize(("dies", "lives"), [("prefill", "decode"), ("decode", "prefill")])
def test_when_a_server_dies_the_request_ends_and_the_next_one_works(pair, dies, lives):
    dying, living, tokens = getattr(pair, dies), getattr(pair, lives), prompt(700, dies)
    answer, body = allocated_on_decode(pair, tokens)
    if dies == "decode":
        dying.signal(signal.SIGSTOP)
        answer = background(living.generate, tokens, **body)
        eventually("prefill computes it", living.holds_pages, 20)
    dying.signal(signal.SIGKILL)
    assert f"the link to the {dies} server has closed" in error_of(answer)
    assert_no_page_is_held(living)
    dying.process.wait()
    setattr(pair, dies, restarted := pair.start(dies, (dying.port, dying.bootstrap_port)))
    restarted.wait_until_up()
    for server in pair.prefill, pair.decode:
        server.call("/update_weight_version", {"new_version": "3"})
    assert_it_serves(pair, f"without {dies}")
