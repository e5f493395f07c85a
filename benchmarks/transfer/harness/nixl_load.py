"""Runs NIXL from several processes to one on a schedule, and prints the seconds of each request.

Usage: python -m harness.nixl_load read|write thread|poll contiguous|fragmented SCHEDULE.json

The schedule lists each request's arrival in seconds, its tokens and its sender. A time counts from
the arrival. Index lists are built beforehand and no request waits for pages. The bytes of the last
requests are checked afterwards. With `thread` the passive side has NIXL's progress thread, and
with `poll` it polls.
"""

import importlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from .peer import Numbers, Pool, describe_pieces
from .workload import PAGE_TOKENS, POOL_PAGES

LEAD_S = 0.2
THREAD_DELAY_US = 100_000
# A sleep ends late, so the last of a pause is spent awake.
AWAKE_S = 0.0002


@dataclass(frozen=True)
class Request:
    index: int
    at_s: float
    sender: int
    source: Numbers
    target: Numbers


def make_agent(name: str, pool: Pool, has_thread: bool) -> Any:
    api = importlib.import_module("nixl_cu12._api")
    settings = api.nixl_agent_config(backends=["UCX"], enable_prog_thread=has_thread)
    # Its Python API has the thread spin, and nine spinning processes starve each other on a few
    # CPUs. With a delay the thread sleeps until UCX has an event.
    config = api.nixlBind.nixlAgentConfig
    delay = config.pthrDelay
    config.pthrDelay = property(delay.fget, lambda own, _: delay.fset(own, THREAD_DELAY_US))
    agent = api.nixl_agent(name, settings)
    agent.register_memory(
        [(at, pool.region_bytes, 0, "") for at in pool.region_addresses()], "DRAM"
    )
    return agent


def meet(agent: Any, other: Connection) -> object:
    """Describes the other side's pieces."""
    address, pieces, metadata = other.recv()
    return describe_pieces(agent, agent.add_remote_agent(metadata), address, pieces)


def drive(
    agent: Any, operation: str, start: float, calls: Sequence[tuple[Request, tuple[object, ...]]]
) -> dict[int, float]:
    """Starts each request when it is due, and polls those that are open."""
    todo, seconds = deque(calls), {}
    running: list[tuple[Request, Any]] = []
    while todo or running:
        pause = start + todo[0][0].at_s - time.monotonic() if todo else 1
        if pause <= 0:
            request, lists = todo.popleft()
            handle = agent.make_prepped_xfer(operation, *lists)
            agent.transfer(handle)
            running.append((request, handle))
        elif not running:
            time.sleep(max(0, pause - AWAKE_S))
        else:
            os.sched_yield()
        for request, handle in running:
            status = agent.check_xfer_state(handle)
            if status == "DONE":
                seconds[request.index] = time.monotonic() - start - request.at_s
                handle.release()
            elif status != "PROC":
                raise RuntimeError(f"a NIXL transfer ended as {status}")
        running = [it for it in running if it[0].index not in seconds]
    return seconds


def assist(agent: Any, polls: bool, other: Connection) -> Any:
    """Keeps UCX going until the other side speaks."""
    while polls and not other.poll():
        for _ in range(256):
            agent.get_new_notifs()
            os.sched_yield()
    return other.recv()


def take_part(
    arguments: list[str], requests: list[Request], number: int | None, others: list[Connection]
) -> dict[int, float]:
    """Plays the sender with this number, or else the receiver, which returns the times."""
    operation, waiting, layout = arguments
    is_source = number is not None
    leads = is_source == (operation == "write")
    senders = 1 + max(request.sender for request in requests)
    pool = Pool(is_source, layout, POOL_PAGES // senders if is_source else POOL_PAGES)
    agent = make_agent(f"side {number}", pool, waiting == "thread" and not leads)
    own = [it for it in requests if number in (None, it.sender)]
    calls = []
    if leads:
        here = describe_pieces(agent, "NIXL_INIT_AGENT", pool.address, len(pool.pieces))
        there = [meet(agent, other) for other in others]
        for it in own:
            ours, theirs = (it.source, it.target) if is_source else (it.target, it.source)
            peer = there[0 if is_source else it.sender]
            calls.append((it, (here, np.int32(ours), peer, np.int32(theirs))))
        # UCX connects on first use, which is no part of the load.
        firsts = {call[0].sender: call for call in reversed(calls)}
        drive(agent, operation.upper(), -np.inf, list(firsts.values()))
    else:
        for other in others:
            other.send((pool.address, len(pool.pieces), agent.get_agent_metadata()))

    polls = waiting == "poll"
    if leads:
        for other in others:
            other.send(time.monotonic() + LEAD_S)
        start = others[0].recv() if is_source else time.monotonic() + LEAD_S
        seconds = drive(agent, operation.upper(), start, calls)
        for other in others:
            other.send(seconds if is_source else {})
    else:
        start = max(assist(agent, polls, other) for other in others)
        for other in others if not is_source else []:
            other.send(start)
        seconds = {}
        for other in others:
            seconds |= assist(agent, polls, other)
    if not is_source:
        check(pool, requests, seconds)
    return seconds


def check(pool: Pool, requests: list[Request], seconds: dict[int, float]) -> None:
    """Checks the requests that are still in the pool, and that had their pages to themselves."""
    busy_until, owner = np.zeros(len(pool.pieces)), np.full(len(pool.pieces), -1)
    for it in requests:
        owner[it.target] = it.index if busy_until[it.target].max() <= it.at_s else -1
        busy_until[it.target] = np.maximum(busy_until[it.target], it.at_s + seconds[it.index])
    for it in requests:
        if (owner[it.target] == it.index).all():
            pool.check_and_wipe(it.source, it.target)


def read_schedule(path: Path, layout: str) -> list[Request]:
    """Each side's requests take its pages in turn, as in `kvferry bench`."""
    schedule = json.loads(path.read_text())
    senders = 1 + max(sender for _, _, sender in schedule)
    sizes = {None: POOL_PAGES} | dict.fromkeys(range(senders), POOL_PAGES // senders)
    orders = {side: Pool.order(layout, pages, side is not None) for side, pages in sizes.items()}
    used = dict.fromkeys(sizes, 0)

    def take(side: int | None, tokens: int) -> Numbers:
        places = np.arange(used[side], used[side] + tokens // PAGE_TOKENS)
        used[side] += len(places)
        return Pool.pieces_of(orders[side], places)

    return [
        Request(index, at_s, sender, take(sender, tokens), take(None, tokens))
        for index, (at_s, tokens, sender) in enumerate(schedule)
    ]


def main() -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # where the library's chatter belongs
    *arguments, schedule = sys.argv[1:]
    requests = read_schedule(Path(schedule), arguments[2])
    number: int | None = None
    others: list[Connection] = []
    for sender in range(1 + max(request.sender for request in requests)):
        ours, theirs = multiprocessing.Pipe()
        if os.fork() == 0:
            # Only then does the receiver's end show here.
            for end in (*others, ours):
                end.close()
            number, others = sender, [theirs]
            break
        theirs.close()
        others.append(ours)
    try:
        seconds = take_part(arguments, requests, number, others)
        if number is None:
            print(*(seconds[it.index] for it in requests), sep="\n", file=results, flush=True)
        # Nobody leaves while another still has a transfer open.
        for other in others:
            other.send(None) if number is None else other.recv()
    except (OSError, EOFError, RuntimeError):
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # the library's destructors can take seconds


if __name__ == "__main__":
    main()
