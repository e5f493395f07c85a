"""Times whole pulls of fragmented pages between two processes on one GPU, with kvferry and NIXL.

    python benchmarks/gpu/pulls.py

It needs torch, NIXL and kvferry, and 28 GiB on the GPU. Every byte is checked. Prints Markdown.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

# The default shape: 98,304 bytes a token.
LAYERS, PAGE_TOKENS, PIECE_BYTES = 48, 16, 16 << 10
SIZES = {"cuda": [16, *(512 << doubling for doubling in range(9))], "cpu": [16, 512]}
REQUESTS = 5
# A contender leaves the larger sizes out once a request takes this long.
MOST_SECONDS = 2.0
NIXL_OVER_TCP = {"UCX_TCP_TX_SEG_SIZE": "64k", "UCX_TCP_RX_SEG_SIZE": "64k"}

# Given a request's pages at the source and at the target, it prepares the call that is timed.
Prepare = Callable[[Any, Any], Callable[[], object]]


def with_kvferry(pool: Any, over_tcp: bool, is_source: bool, other: Connection) -> Prepare:
    import kvferry

    shape = {"layers": LAYERS, "kv_heads": 4, "head_bytes": 256, "pages": pool.shape[1]}
    layout = kvferry.Layout.paged("benchmark", "bf16", **shape)
    engine = kvferry.Engine(layout, [pool.view(-1)], same_host=not over_tcp)
    other.send(engine.address)
    address = other.recv()
    peer = None if is_source else engine.connect(address)

    def prepare(source: Any, target: Any) -> Callable[[], object]:
        if not peer:
            offer = engine.offer(kvferry.Pages(source.tolist()))
            other.send(offer.ticket)
            return offer.wait
        ticket, pages = other.recv(), kvferry.Pages(target.tolist())
        return lambda: peer.pull(ticket, pages).wait()

    return prepare


def with_nixl(api: Any, pool: Any, is_source: bool, other: Connection) -> Prepare:
    """As in vLLM, every piece is described once, and a request is only their indices."""
    kind = "VRAM" if pool.is_cuda else "DRAM"
    agent = api.nixl_agent(f"source: {is_source}", api.nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(pool.data_ptr(), pool.nbytes, 0, "")], kind)
    other.send((pool.data_ptr(), agent.get_agent_metadata()))
    their_address, metadata = other.recv()
    if is_source:
        # Its own thread answers, for as long as the agent is kept.
        return lambda *_: agent.get_new_notifs

    def describe(owner: str, address: int) -> Any:
        starts = np.arange(address, address + pool.nbytes, PIECE_BYTES, dtype=np.uint64)
        rows = np.column_stack([starts, np.full_like(starts, PIECE_BYTES), 0 * starts])
        return agent.prep_xfer_dlist(owner, rows, kind)

    ours = describe("NIXL_INIT_AGENT", pool.data_ptr())
    theirs = describe(agent.add_remote_agent(metadata), their_address)

    def prepare(source: Any, target: Any) -> Callable[[], object]:
        regions = np.arange(2 * LAYERS) * pool.shape[1]
        there, here = (
            np.add.outer(regions, it).ravel().astype(np.int32) for it in (source, target)
        )

        def move() -> None:
            request = agent.make_prepped_xfer("READ", ours, here, theirs, there)
            status = agent.transfer(request)
            while status == "PROC":
                status = agent.check_xfer_state(request)
            request.release()

        return move

    return prepare


def take_part(
    library: str, over_tcp: bool, device: str, is_source: bool, other: Connection
) -> None:
    """The target prints the contender's row."""
    os.environ |= {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}
    if over_tcp:
        os.environ |= NIXL_OVER_TCP | {"UCX_TLS": "tcp,self" + ",cuda_copy" * (device == "cuda")}
    else:
        # Without it, UCX leaves its shared-memory lanes out.
        os.environ["UCX_MM_ERROR_HANDLING"] = "y"
    # Some builds of torch crash NIXL if they are loaded before it.
    api = importlib.import_module("nixl_cu13._api") if library == "NIXL" else None
    import torch

    pages = SIZES[device][-1] // PAGE_TOKENS
    pool = torch.zeros(2 * LAYERS, pages, PIECE_BYTES // 8, dtype=torch.int64, device=device)
    # Each word of the source tells its place.
    words = torch.arange(1, pool[0].numel() + 1, device=device).view_as(pool[0])
    for region in range(2 * LAYERS) if is_source else ():
        pool[region] = words + region * words.numel()
    settle = torch.cuda.synchronize if device == "cuda" else lambda: None
    settle()
    if api:
        prepare = with_nixl(api, pool, is_source, other)
    else:
        prepare = with_kvferry(pool.view(torch.uint8), over_tcp, is_source, other)

    rng, cells = np.random.default_rng(0), []
    for tokens in SIZES[device]:
        seconds = []
        for _ in range(1 + REQUESTS):
            source, target = (rng.permutation(pages)[: tokens // PAGE_TOKENS] for _ in range(2))
            move, started = prepare(source, target), time.perf_counter()
            move()
            took = time.perf_counter() - started
            if is_source:
                seconds.append(other.recv())
                continue
            expected = words[source]
            for region in range(2 * LAYERS):
                if not pool[region, target].equal(expected + region * words.numel()):
                    raise SystemExit(f"error: {library} landed wrong bytes")
                pool[region, target] = 0
            settle()
            seconds.append(took)
            other.send(took)
        median = statistics.median(seconds[1:])
        gigabytes = 2 * LAYERS * PIECE_BYTES * tokens / PAGE_TOKENS / 1e9
        cells.append(f"{1e3 * median:.2f} ({gigabytes / median:.1f})")
        if median > MOST_SECONDS:
            break
    if not is_source:
        print(
            f"| {'TCP' if over_tcp else 'One host'} | {library} | {' | '.join(cells)} |", flush=True
        )
    os._exit(0)  # NIXL's destructors can take seconds.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=SIZES, default="cuda", help="cpu checks this script")
    device, context = parser.parse_args().device, multiprocessing.get_context("spawn")
    print(f"Milliseconds and GB/s: the median of {REQUESTS} requests after each size's first.\n")
    print(f"| Path | Library | {' | '.join(f'{it:,} tokens' for it in SIZES[device])} |")
    print("|---" * (2 + len(SIZES[device])) + "|", flush=True)
    for over_tcp, library in [(it, name) for it in (False, True) for name in ("kvferry", "NIXL")]:
        ends = context.Pipe()
        sides = [
            context.Process(target=take_part, args=(library, over_tcp, device, it, ends[it]))
            for it in (False, True)
        ]
        for side, end in zip(sides, ends, strict=True):
            side.start()
            end.close()
        for side in sides:
            side.join()
        if any(side.exitcode for side in sides):
            raise SystemExit(f"error: {library} failed")


if __name__ == "__main__":
    main()
