"""The timings file: one row of the transfer format for each load."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from logging import Logger
from typing import Any

from .messages import Failure, Timing


class TimingsFile:
    """It writes on a thread of its own, since a scheduler must not wait for a disk."""

    def __init__(self, path: str, logger: Logger) -> None:
        self._path, self._logger, self._warned = path, logger, False
        self._writer = ThreadPoolExecutor(1, "kvferry-timings")

    def append(self, row: dict[str, Any]) -> None:
        if self._path:
            self._writer.submit(self._write, json.dumps(row).encode() + b"\n")

    def _write(self, line: bytes) -> None:
        try:
            # One write of one line, so that several servers can share a file.
            with open(self._path, "ab", buffering=0) as file:
                file.write(line)
        except OSError as error:
            if not self._warned:
                self._logger.warning("Cannot write the timings file: %s", error)
            self._warned = True

    def close(self) -> None:
        self._writer.shutdown()


def row_of(
    request_id: str,
    tokens: int,
    outcomes: Sequence[Timing | Failure],
    codec: str,
    peer: str,
    streamed: bool,
) -> dict[str, Any]:
    """All workers' parts as one row."""
    asked, known = min(it.asked for it in outcomes), max(it.known for it in outcomes)
    total = known - asked
    row = {"input_tokens_est": tokens, "rx_total_s": total, "rx_t_start_unix": asked}
    labels = {"req_ids": [request_id], "codec": codec, "peer": peer}
    if failures := [it for it in outcomes if isinstance(it, Failure)]:
        return row | labels | {"total_bytes": 0, "pure_transfer_s": 0, "error": failures[0].error}
    parts = [it for it in outcomes if isinstance(it, Timing)]
    first = min(parts, key=lambda part: (part.bytes == 0, part.started))
    landed, computed = max(part.landed for part in parts), min(part.computed for part in parts)
    wire = landed - first.started
    return {
        **row,
        **labels,
        **({"layout": "streamed"} if streamed else {}),
        "total_bytes": sum(part.bytes for part in parts),
        "pure_transfer_s": wire,
        "rx_overhead_s": total - wire,
        "send_t_start_unix": first.sent,
        "transport": first.transport,
        "codec": codec if any(part.codec == codec for part in parts) else "raw",
        "queue_s": first.started - asked,
        "wire_s": wire,
        "completion_s": known - landed,
        "wire_bytes": sum(part.wire_bytes for part in parts),
        "hidden_s": computed - asked,
        "exposed_s": known - computed,
    }
