"""Tells a client's waits why they see no progress.

Its looks at the spool take the place of the watcher's searches, so they cost the server no more.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from rollout_client.core.reasons import Awaited
from rollout_client.core.survey import Explanation, Survey
from rollout_client.core.text import counted, one_line
from rollout_spool.fs.layout import Spool

log = logging.getLogger(__name__)

REVIEW_AFTER_S = 7.5  # of waiting without a record. Two reviews in a row make a warning
_SECONDS_A_LOOK = 0.25  # the watcher's searches make at least twice as many
_REPEAT_AFTER_S = 600.0  # a stream may meet the same hold-up at every step
_FRESH_S = 1.0
_SHORTEST_WAIT_S = 0.5  # a caller with a shorter timeout is polling
_PARTS_ASKED = 16


@dataclass(eq=False)
class Stall:
    """A spell in which one waiter has had no record."""

    warned_at: dict[Awaited | None, float]  # the waiter's own, which outlasts the spell
    part_ids: list[str] = field(default_factory=list)
    due: bool = False
    holdup: Explanation | None = None  # at the last review
    told: Awaited | None = None


class Explainer:
    def __init__(self, spool: Spool) -> None:
        self.stalls: set[Stall] = set()  # waiters add and remove their own
        self.paid_at = -math.inf  # until then the watcher makes no search
        self._spool = spool
        self._lock = threading.Lock()
        self._last: tuple[float, Survey] | None = None

    def review(self, *, quietly: bool) -> list[str] | None:
        """Look into the stalls that are due, if any. Returns their parts that were not found."""
        stalls = list(self.stalls)
        if not (due := {stall: stall.part_ids for stall in stalls if stall.due}):
            return None
        lasting: dict[Awaited | None, list[Stall]] = defaultdict(list)
        with self._lock:
            survey = self._survey([part for part_ids in due.values() for part in part_ids])
            for stall, part_ids in due.items():
                before, stall.holdup, stall.due = stall.holdup, survey.holdup(part_ids), False
                if before and stall.holdup and not stall.told and stall in self.stalls:
                    lasting[stall.holdup.waits_for].append(stall)
            self._pay(survey)
        now, said = time.monotonic(), {stall.told for stall in stalls}
        for kind, alike in () if quietly else lasting.items():
            news = [s for s in alike if now - s.warned_at.get(kind, -math.inf) > _REPEAT_AFTER_S]
            if news and kind not in said and (first := news[0].holdup):
                others = f", like {counted(len(news) - 1, 'other wait')}" * (len(news) > 1)
                name = one_line(first.request_id)
                log.warning("no progress on request %s%s. It is %s", name, others, first)
            for stall in news:
                stall.told, stall.warned_at[kind] = kind, now
        return [part_id for part_id, place in survey.places.items() if place is None]

    def at_timeout(self, part_ids: list[str], all_ids: list[str], timeout_s: float) -> str | None:
        """What one request waits for. Waits that run out together share a survey of `all_ids`."""
        if not self._lock.acquire(timeout=_FRESH_S):
            return None
        try:
            now = time.monotonic()
            made_at, survey = self._last or (-math.inf, None)
            recent = now - made_at < _FRESH_S or (now < self.paid_at and timeout_s < REVIEW_AFTER_S)
            if not (survey and recent and survey.places.keys() >= set(part_ids)):
                if timeout_s < _SHORTEST_WAIT_S and now < self.paid_at:
                    return None
                survey = self._survey([*part_ids, *all_ids])
            parts = [survey.explain(part_id) for part_id in part_ids[:_PARTS_ASKED]]
            self._pay(survey)
        finally:
            self._lock.release()
        told = min(parts, key=lambda part: (part.waits_for is None, part.place != "claimed"))
        if told.place in ("ended", "missing"):  # it is moving just now
            return None
        return f"It is {told}" if len(part_ids) == 1 else f"Its part {told.request_id} is {told}"

    def _survey(self, part_ids: list[str]) -> Survey:
        offset = self._spool.now() - time.monotonic()
        survey = Survey(self._spool, lambda: time.monotonic() + offset)
        survey.looks += 2
        survey.find(part_ids)
        self._last = time.monotonic(), survey
        return survey

    def _pay(self, survey: Survey) -> None:
        """One pause covers looks that overlap, so that searches are never put off for long."""
        self.paid_at = max(self.paid_at, time.monotonic() + survey.looks * _SECONDS_A_LOOK)
        survey.looks = 0
