"""Both connectors under one stopwatch, which appends a row for each load to the file in `LOADS`."""

import json
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from kvferry.vllm import KvferryConnector
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

HOOKS = "bind_connector_metadata", "start_load_kv", "wait_for_save", "get_transfer_results"


def timed(connector: Any, loads_in: Callable[[Any], Iterable[str]]) -> Any:
    told: dict[str, float] = {}
    # The time inside the connector's calls, for each step since the oldest load began.
    steps: list[float] = []

    def wrap(name: str) -> Callable[..., Any]:
        def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            if name == "bind_connector_metadata":
                steps[:] = [*steps, 0] if told else [0]
                told.update(dict.fromkeys(loads_in(args[0]), began))
            result = getattr(connector, name)(self, *args, **kwargs)
            ended = time.perf_counter()
            steps[-1] += ended - began
            for request in result.finished_recving if name == "get_transfer_results" else ():
                with open(os.environ["LOADS"], "a") as file:
                    print(json.dumps([ended - told.pop(request), max(steps)]), file=file)
            return result

        return hook

    return type(connector.__name__, (connector,), {name: wrap(name) for name in HOOKS})


Kvferry = timed(KvferryConnector, lambda metadata: metadata.step.loads)
Nixl = timed(
    KVConnectorFactory.get_connector_class_by_name("NixlConnector"),
    lambda metadata: metadata.reqs_to_recv,
)
