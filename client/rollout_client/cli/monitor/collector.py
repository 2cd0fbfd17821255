"""A spool's snapshot as Prometheus metrics."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollout_client.cli.monitor.observer import Observer
from rollout_client.cli.monitor.snapshot import Snapshot
from rollout_client.cli.text import one_line
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.heartbeat import State

_STATES = (*get_args(State), "silent", "dead", "other")
_GAUGES = {
    "requests_held": "Requests that the worker has claimed.",
    "sequences_left": "Samples that the worker has yet to finish.",
}
_COUNTERS = {
    "tokens": "Tokens drawn.",
    "steps": "Steps of the engine.",
    "served": "Requests answered with a result.",
    "errors": "Requests answered with an error.",
    "loads": "Loads of weights.",
    "engine_restarts": "Times that the engine was replaced.",
}


class SpoolCollector(Collector):
    """Looks at the spool whenever it is asked, so that it never serves an old answer."""

    def __init__(self, spool: Spool) -> None:
        self._root = _label(spool.root)
        self._observer = Observer(spool)
        self._lock = threading.Lock()

    def collect(self) -> Iterator[Metric]:
        snapshot = None
        try:
            with self._lock:
                snapshot = self._observer.watch()
        except OSError as error:
            print(one_line(f"rollout-spool: cannot read the spool: {error}"), file=sys.stderr)
        yield self._gauge("spool_readable", "1 if the spool could be read.", snapshot is not None)
        if snapshot is not None:
            yield from self._of_spool(snapshot)
            yield from self._of_workers(snapshot)

    def _gauge(self, name: str, meaning: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(f"rollout_{name}", meaning, labels=["spool"])
        gauge.add_metric([self._root], value)
        return gauge

    def _of_spool(self, snapshot: Snapshot) -> Iterator[Metric]:
        serving = sum(worker.serving for worker in snapshot.workers)
        oldest_s = snapshot.oldest_waiting_s or 0
        yield self._gauge("workers_serving", "Workers that beat and have not failed.", serving)
        yield self._gauge("requests_waiting", "Requests in the queue.", snapshot.waiting)
        yield self._gauge("oldest_waiting_seconds", "Age of the oldest one.", oldest_s)
        yield self._gauge("requests_claimed", "Requests that workers hold.", snapshot.claimed)
        yield self._gauge("results_uncollected", "Records in results/.", snapshot.results)
        yield self._gauge("files_refused", "Files in refused/.", snapshot.refused)
        yield self._gauge("tokens_per_second", "Over the last 30 s.", snapshot.tokens_per_s)
        states = Counter(w.state if w.state in _STATES else "other" for w in snapshot.workers)
        workers = GaugeMetricFamily("rollout_workers", "By state.", labels=["spool", "state"])
        for state in _STATES:
            workers.add_metric([self._root, state], states[state])
        yield workers

    def _of_workers(self, snapshot: Snapshot) -> Iterator[Metric]:
        """Not of those that have ended: a preemptible pool leaves thousands."""
        labels = ["spool", "worker"]
        present = [
            ([self._root, _label(worker.worker_id)], worker.status)
            for worker in snapshot.workers
            if worker.status and not worker.ended
        ]
        for field, meaning in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if field in _GAUGES else CounterMetricFamily
            family = kind(f"rollout_worker_{field}", meaning, labels=labels)
            for values, status in present:
                family.add_metric(values, getattr(status, field))
            yield family
        facts = ["host", "version", "engine", "weights_id"]
        info = GaugeMetricFamily("rollout_worker_info", "Always 1.", labels=labels + facts)
        for values, status in present:
            info.add_metric(values + [_label(getattr(status, f) or "")[:200] for f in facts], 1)
        yield info


def _label(text: str) -> str:
    """Printable ASCII, and different for different texts: two equal series would fail a scrape."""
    return text.encode("unicode_escape").decode()
