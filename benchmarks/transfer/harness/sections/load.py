"""Under load: many senders beside NIXL, and `plan` beside `bench`."""

import functools
import itertools
import json
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from .. import kvferry, rivals
from ..links import far_host
from ..processes import output_of
from ..report import Targets, print_table, spread
from ..workload import PAGE_TOKENS, POOL_PAGES, Load, Plan

SENDERS = 8
# A burst fills the receiver's pool once, so nobody checks or waits for pages during it.
BURST_TOKENS = 512
BURST_REQUESTS = POOL_PAGES * PAGE_TOKENS // BURST_TOKENS
# A burst is short and noisy, and two of kvferry's are compared, so it runs this many for each round.
OWN_TURNS = 4
MIX = {16: 0.5, 128: 0.3, 512: 0.2}
REQUESTS = 1000
NIXL_WAYS = [("read", "thread"), ("write", "thread"), ("write", "poll"), ("read", "poll")]
# Only the ways with this share of NIXL's best throughput go on to the load.
CONTENDS = 0.6

LINK_GBIT = 10
LINK_SENDERS = 4
LINK_MIX = {128: 0.6, 512: 0.3, 1024: 0.1}
LINK_REQUESTS = 5000
# The cache of SmolLM2-135M: 23,040 bytes a token.
LINK_MODEL = {"model_type": "llama", "num_hidden_layers": 30, "num_key_value_heads": 3}
LINK_MODEL |= {"num_attention_heads": 9, "head_dim": 64, "hidden_size": 576}
# A prefill that takes no time, so that `plan`'s transfers start when `bench`'s do.
NO_PREFILL = ("--prefill-tflops", 1e9)
PLANS = ["`plan --transfer`", "`plan --link`"]
HEADER = ["Load", "Requests a second", "p50, ms", *PLANS, "p99, ms", *PLANS]

LOG_GBIT = 4
# 512 bytes a token, so that a whole log's prompts cross in about a minute.
LOG_MODEL = {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 1}
LOG_MODEL |= {"num_attention_heads": 1, "head_dim": 128, "hidden_size": 128}


def fan_in(plan: Plan, targets: Targets) -> None:
    """8 senders to one receiver over TCP, beside NIXL: a burst, then a steady load"""
    for layout in plan.layouts:
        ways = _bursts(plan, targets, layout)
        capacity, rows = max(ways.values()), []
        for share in (0.6, 0.85):
            rate = share * capacity * 1e9 / Load.mean_bytes(MIX)
            ours, theirs = zip(
                *(_tails(rate, layout, ways) for _ in range(plan.rounds)), strict=True
            )
            cells = (spread([it[at] for it in runs]) for at in (50, 99) for runs in (ours, theirs))
            rows.append([f"{share:.0%}", f"{rate:.0f}", *cells])
            own, other = (statistics.median(it[99] for it in runs) for runs in (ours, theirs))
            what = f"{SENDERS} senders, {layout}, p99 over NIXL's at {share:.0%} of its throughput"
            targets.at_most(what, own / other, 0.5, "x")
        header = ["Of NIXL's throughput", "Requests a second", "p50, ms", "NIXL", "p99, ms", "NIXL"]
        print_table(f"{SENDERS} senders under load, {layout}", header, rows)


def _tails(rate: float, layout: str, ways: dict[tuple[str, str], float]) -> list[dict[int, float]]:
    """The p50 and p99 of one run in milliseconds: kvferry's, and those of NIXL's best ways."""
    ours = kvferry.load(SENDERS, rate, REQUESTS, MIX, "--layout", layout)
    quick = (way for way, speed in ways.items() if speed >= CONTENDS * max(ways.values()))
    theirs = [rivals.nixl_load(*way, layout, ours) for way in quick]
    return [
        {at: 1e3 * min(run.percentile(at) for run in runs) for at in (50, 99)}
        for runs in ([ours], theirs)
    ]


def _bursts(plan: Plan, targets: Targets, layout: str) -> dict[tuple[str, str], float]:
    """Returns NIXL's best GB/s from many senders, in each of its ways."""
    runs: dict[tuple[object, int], list[float]] = defaultdict(list)
    for turn in range(plan.rounds * OWN_TURNS):
        in_turn = kvferry.bench(layout, BURST_REQUESTS * [BURST_TOKENS]).speed(BURST_TOKENS)
        runs["in turn", 1].append(in_turn)
        for senders in (1, SENDERS):
            ours = kvferry.load(senders, 1e9, BURST_REQUESTS, {BURST_TOKENS: 1}, "--layout", layout)
            runs["kvferry", senders].append(ours.speed())
            for way in [] if turn % OWN_TURNS else NIXL_WAYS:
                runs[way, senders].append(rivals.nixl_load(*way, layout, ours).speed())
    speeds = {key: statistics.median(own) for key, own in runs.items()}
    names: dict[object, str] = {"kvferry": "kvferry"}
    names |= {way: "NIXL, {}, {}".format(*way) for way in NIXL_WAYS}
    rows = [[names[it], *(spread(runs[it, count]) for count in (1, SENDERS))] for it in names]
    rows.insert(1, ["kvferry, one request at a time", spread(runs["in turn", 1]), ""])
    title = f"A burst of {BURST_REQUESTS} requests of {BURST_TOKENS} tokens, {layout}, GB/s"
    print_table(title, ["", "1 sender", f"{SENDERS} senders"], rows)
    kept = speeds["kvferry", SENDERS] / max(speeds["kvferry", 1], speeds["in turn", 1])
    targets.at_least(f"{SENDERS} senders, {layout}, share of one pair", 100 * kept, 90, "%")
    return {way: max(runs[way, SENDERS]) for way in NIXL_WAYS}


def planned(_: Plan, targets: Targets) -> None:
    """`plan`'s p50 and p99 beside `bench`'s on a rate-limited link, at three loads"""
    with far_host() as host, host.listening() as port, tempfile.TemporaryDirectory() as folder:
        model, sweep = Path(folder, "config.json"), Path(folder, "sweep.json")
        model.write_text(json.dumps(LINK_MODEL))
        # A real link saves up no time while it is idle.
        link = host.cable(LINK_GBIT, burst="128k")
        across = ("--model", model, "--connect", f"{link.far}:{port}")
        sizes = ",".join(map(str, [16, *LINK_MIX, 4096]))
        output_of(kvferry.command(*across, "--tokens", sizes, "--repeat", 20, "--out", sweep))
        predict = functools.partial(_predict, model)
        rows = []
        for share in (0.3, 0.6, 0.85):
            rate = share / predict(1, "--transfer", sweep)["load"]
            measured = kvferry.load(LINK_SENDERS, rate, LINK_REQUESTS, LINK_MIX, *across)
            fitted, rated = predict(rate, "--transfer", sweep), predict(rate, "--link", LINK_GBIT)
            rows.append([f"{share:.0%}", f"{rate:.1f}"])
            for at in (50, 99):
                what = f"`plan`'s error in p{at} at {share:.0%} load"
                rows[-1] += _compare(targets, what, at, measured.percentile(at), fitted, rated)
    print_table(f"{LINK_SENDERS} senders on a link of {LINK_GBIT} Gbit/s", HEADER, rows)


def replayed(_: Plan, targets: Targets) -> None:
    """The same for the request logs in $KVFERRY_LOGS, at their own times scaled to three loads"""
    logs = os.environ.get("KVFERRY_LOGS", "").split()
    with far_host() as host, host.listening() as port, tempfile.TemporaryDirectory() as folder:
        model, sweep, out = (Path(folder, f"{it}.json") for it in ("config", "sweep", "load"))
        model.write_text(json.dumps(LOG_MODEL))
        link = host.cable(LOG_GBIT, burst="128k")
        across = ("--model", model, "--connect", f"{link.far}:{port}")
        output_of(kvferry.command(*across, "--tokens", "16,512,4096,32768,131072", "--out", sweep))
        rows = []
        for log, share in itertools.product(logs, (0.3, 0.6, 0.85)):
            rate = share / _raw(model, "--trace", log, "--rate", 1, "--transfer", sweep)["load"]
            traffic = ("--trace", log, "--rate", rate)
            output_of(kvferry.command(*across, *traffic, "--out", out))
            times = [row["rx_total_s"] for row in json.loads(out.read_text())["rows"]]
            measured = statistics.quantiles(times, n=100, method="inclusive")
            fitted = _raw(model, *traffic, "--transfer", sweep)
            rated = _raw(model, *traffic, "--link", LOG_GBIT)
            rows.append([Path(log).name, f"{share:.0%}", f"{rate:.1f}"])
            for at in (50, 99):
                what = f"`plan`'s error in p{at} of {Path(log).name} at {share:.0%} load"
                rows[-1] += _compare(targets, what, at, measured[at - 1], fitted, rated)
    print_table(f"Request logs on a link of {LOG_GBIT} Gbit/s", ["Log", *HEADER], rows)


def _compare(
    targets: Targets, what: str, at: int, measured: float, *options: dict[str, Any]
) -> list[str]:
    """Judges the first option's percentile, and returns all of them in milliseconds."""
    times = [measured, *(it[f"p{at}_s"] for it in options)]
    targets.at_most(what, 100 * abs(times[1] / measured - 1), 20, "%")
    return [f"{it * 1e3:.2f}" for it in times]


def _predict(model: Path, rate: float, *link: object) -> dict[str, Any]:
    traffic = kvferry.traffic(rate, LINK_REQUESTS, LINK_MIX)
    return _raw(model, *traffic, *link, "--prefill-workers", LINK_SENDERS)


def _raw(model: Path, *flags: object) -> dict[str, Any]:
    """What `plan` says of raw pages that leave after prefill."""
    command = [os.environ["KVFERRY"], "plan", "--model", model, *flags, *NO_PREFILL, "--json"]
    options: list[dict[str, Any]] = json.loads(output_of(command))["traffic"]["options"]
    return next(it for it in options if it["codec"] == "raw" and not it["streamed"])
