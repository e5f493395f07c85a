"""A real model behind the router, started by the documented command, against a single server."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import eventually, free_port, prompt, running
from servers import FLAGS, Process, Server, assert_same_output, vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_FLAGS = "--dtype float32 --max-model-len 1024"
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4
SCRIPT = Path(__file__).parents[3] / "examples" / "serve-vllm"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    from huggingface_hub import snapshot_download

    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    folder = tmp_path_factory.mktemp("serving")
    ports = {f"{name}_PORT": free_port() for name in ("PREFILL", "DECODE", "ROUTER", "METRICS")}
    settings = {name: str(port) for name, port in ports.items()}
    settings["SETTINGS"] = json.dumps({"timings_file": str(folder / "timings.jsonl")})
    command = [SCRIPT, model, *FLAGS, *OWN_FLAGS.split()]
    router = Process(ports["ROUTER_PORT"], command, folder / "pair.log", settings)
    with running(router, vllm(model, folder / "single.log", OWN_FLAGS)) as (router, single):
        prefill, decode = Server(ports["PREFILL_PORT"]), Server(ports["DECODE_PORT"])
        yield SimpleNamespace(
            router=router, single=single, prefill=prefill, decode=decode, folder=folder, model=model
        )


def tokens_of(server, tokens):
    return server.complete(tokens, max_tokens=8)["choices"][0]["logprobs"]["tokens"]


def assert_transferred_and_equal(site, prompts, at_once=1, cached=0):
    sources = "external_kv_transfer", "local_cache_hit", "local_compute"
    before = list(map(site.decode.prompt_tokens, sources))
    with ThreadPoolExecutor(at_once) as threads:
        split = list(threads.map(lambda tokens: tokens_of(site.router, tokens), prompts))
        assert split == list(threads.map(lambda tokens: tokens_of(site.single, tokens), prompts))
    moved, hit, computed = (
        site.decode.prompt_tokens(it) - was for it, was in zip(sources, before, strict=True)
    )
    # vLLM computes a prompt's last token again, for its logits.
    assert hit == cached and computed <= len(prompts)
    assert moved + hit + computed == sum(map(len, prompts))
    eventually(
        "all pages are free", lambda: not (site.prefill.holds_pages() or site.decode.holds_pages())
    )


def test_prompts_below_at_and_across_page_boundaries(site):
    assert_transferred_and_equal(site, [prompt(n, seed=n) for n in (1, 5, 31, 32, 33, 64, 65, 600)])


def test_concurrent_requests(site):
    assert_transferred_and_equal(site, [prompt(20 + 13 * n, seed=1000 + n) for n in range(8)], 8)


def test_a_prefix_hit_moves_only_the_missing_pages(site):
    prefix = prompt(96, seed=2000)
    assert_transferred_and_equal(site, [prefix + prompt(10, seed=1)])
    before = site.decode.metric("kvferry_bytes_total")
    assert_transferred_and_equal(site, [prefix + prompt(40, seed=2)], cached=96)
    assert site.decode.metric("kvferry_bytes_total") - before == 2 * 32 * TOKEN_BYTES


def test_bench_drives_the_servers_and_the_timings_file_opens(site):
    def kvferry(flags):
        subprocess.run(
            [sys.executable, "-m", "kvferry", *flags.split()], cwd=site.folder, check=True
        )

    kvferry(
        f"bench --prefill {site.prefill.url} --decode {site.decode.url} --repeat 1 --out out.json"
    )
    result = json.loads((site.folder / "out.json").read_text())
    assert [row["input_tokens_est"] for row in result["rows"]] == [16, 512]
    row = result["rows"][1]
    assert (row["total_bytes"], row["codec"]) == (512 * TOKEN_BYTES, "raw")
    assert 0 < row["pure_transfer_s"] < row["rx_total_s"] < row["ttft_s"] - row["prefill_s"]
    assert row["transfer_share"] == pytest.approx(row["rx_total_s"] / row["ttft_s"])

    logged = json.loads((site.folder / "timings.jsonl").read_text().splitlines()[-1])
    assert logged.items() <= row.items()
    kvferry("report timings.jsonl")

    servers = f"--prefill {site.prefill.url} --decode {site.decode.url}"
    kvferry(f"bench {servers} --senders 2 --rate 1e6 --requests 12 --tokens 32,64 --out load.json")
    result = json.loads((site.folder / "load.json").read_text())
    rows = result["rows"]
    assert sorted(row["total_bytes"] / TOKEN_BYTES for row in rows) == 6 * [32] + 6 * [64]
    assert all(row["peer"] and row["rx_total_s"] < row["ttft_s"] for row in rows)
    assert result["load"]["overloaded"]


def test_a_lossy_codec_stays_close_to_a_single_server(site):
    essay = (SCRIPT.parents[1] / "crates/studies/src/text/built_in.txt").read_text()
    settings = {"kv_connector_extra_config": {"codec": "int8", "same_host": False}}
    with running(vllm(site.model, site.folder / "int8.log", OWN_FLAGS, settings)) as (decode,):
        for text in essay[:300], essay[1000:2500]:
            split = decode.complete(text, kv_transfer_params=site.prefill.offer(text))
            exact = site.single.complete(text)
            assert_same_output(split, exact, tolerance=0.1)
            assert split["choices"][0]["logprobs"] != exact["choices"][0]["logprobs"]
        sent, held = (decode.metric(f"kvferry_{it}_total") for it in ("wire_bytes", "bytes"))
        assert 3 < held / sent < 4
