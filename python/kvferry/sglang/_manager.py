"""What one of SGLang's ranks keeps for all its requests: the engine, and the way to its peers."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVManager

from .._serving.adapters import Adapters
from .._serving.endpoint import Endpoint
from .._serving.identity import describe
from .._serving.messages import Failure, Reports, Timing
from .._serving.metrics import Exporter, Observation
from .._serving.tickets import Inputs
from .._serving.timings import TimingsFile
from . import _bootstrap, _internals
from ._layout import CacheMap
from ._settings import read_settings

logger = logging.getLogger("sglang.kvferry")
# A rank with nothing to compute waits this long for news, and so leaves its CPU to the engine.
IDLE_WAIT_S = 0.001
# A note has 1 MiB, with its header.
MOST_FIRST_TOKEN_BYTES = 1_000_000


class Manager(BaseKVManager, _internals.ManagerAttributes):
    def __init__(self, args: Any, mode: Any, server_args: Any, is_mla: bool = False) -> None:
        self.kv_args, self.settings = args, read_settings()
        self.rank = rank = _internals.Rank(sys._getframe(1), args)
        if sum(args.aux_item_lens) > MOST_FIRST_TOKEN_BYTES:
            raise ValueError(
                f"kvferry sends at most {MOST_FIRST_TOKEN_BYTES} bytes with the first token; lower "
                "--disaggregation-max-top-logprobs-num or --sampling-mask-max-tokens"
            )
        self.cache = CacheMap(rank.groups(), args.page_size, rank.place)
        identity = describe(self.settings, *rank.weights(), rank.facts)
        # Even servers of one `model_id` must agree on these.
        identity += f"\nsizes of the first token's metadata={args.aux_item_lens}"
        listen = self.settings.listen_address(rank.number, _internals.own_host)
        self.endpoint = Endpoint(
            self.cache, identity, rank.place, listen, self.settings, logger, rank.is_prefill
        )
        self.directory = _bootstrap.Directory(self.endpoint.links, self.settings)
        self.timings = TimingsFile(self.settings.timings_file, logger)
        # A row needs every rank's part.
        self.writes_timings = any(rank.gather(bool(self.settings.timings_file)))
        self._adapters = Adapters(bool(self.settings.model_id), logger)
        self._exporter = self._export(labels) if (labels := rank.metric_labels()) else None
        # The loads under way, each with its outcome once it has one.
        self.loads: dict[str, Timing | Failure | None] = {}
        # The senders or receivers that have not ended, in order of arrival.
        self.open: dict[Any, None] = {}
        rank.install_hooks(self.endpoint, self._turn)
        if rank.is_prefill:
            self.register_to_bootstrap()

    def _export(self, labels: dict[str, Any]) -> Exporter:
        # It must be imported after SGLang has said where its processes share their metrics.
        from prometheus_client import Counter, Gauge, Histogram

        kinds = Histogram, Counter, Gauge
        return Exporter("sglang", kinds, [*labels], {0: [*labels.values()]}, self.settings)

    def register_to_bootstrap(self) -> None:
        rank, secret = self.rank, self.settings.secret
        for index, workers in rank.replicas_to_register(self.endpoint.address).items():
            where = rank.bootstrap_address()
            _bootstrap.register(*where, index, rank.replicas, workers, rank.http_port, secret)

    def inputs_of(self, request: Any) -> Inputs:
        adapter = self.rank.adapter(request)
        prompt, media = _internals.prompt_digests(request)
        return Inputs(prompt, self._adapters.digest(adapter) if adapter else "", media)

    def _turn(self) -> None:
        """Once in each turn of the scheduler's loop, which polls only some requests on some ranks."""
        idle, loading = bool(self.open) and self.rank.is_idle(), None in self.loads.values()
        self.endpoint.sender.poll()
        self.endpoint.receiver.poll(idle)
        reports = self.endpoint.receiver.take_reports()
        self.endpoint.mailbox.collect(IDLE_WAIT_S if idle and not loading else 0)
        self.loads |= {id: outcome for id, outcome in reports.loads if id in self.loads}
        # A failure is counted when its request ends, whatever its cause.
        landed = Reports(loads=[it for it in reports.loads if isinstance(it[1], Timing)])
        self.count(self.endpoint.observations(landed))
        for handover in [*self.open]:
            handover.advance()

    def count(self, observations: Iterable[Observation]) -> None:
        for series, amount in observations:
            if self._exporter:
                self._exporter.record(0, series, amount)

    def submit_prefill_recompute(self, receiver: Any, request: dict[str, Any]) -> None:
        if self.rank.is_leader:
            receiver.ask_prefill_again(request)
