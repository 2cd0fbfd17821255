"""Claims this worker's share of the queue, and keeps its jobs in step with its claims on disk."""

import logging
import math
from collections.abc import Callable

from rollout_spool.fs.watch import PollBackoff
from rollout_spool.queue.claims import RequestFile
from rollout_worker.supervisor.fleet import balance
from rollout_worker.supervisor.fleet.balance import Peer
from rollout_worker.supervisor.fleet.peers import Fleet
from rollout_worker.supervisor.fleet.rebalancer import as_peer
from rollout_worker.supervisor.intake.background import (
    RightOfWay,
    is_background,
    without_background,
)
from rollout_worker.supervisor.intake.backlog import Waiting
from rollout_worker.supervisor.intake.intake import Intake
from rollout_worker.supervisor.intake.listener import Listener
from rollout_worker.supervisor.jobs.dispatcher import Dispatcher
from rollout_worker.supervisor.jobs.load_backoff import LoadBackoff
from rollout_worker.supervisor.jobs.result_writer import ResultWriter

log = logging.getLogger(__name__)

_CLAIMS_IN_A_TURN = 64
_READS_AHEAD = 4  # between two looks at the queue, which may be emptying fast
_REVIEW_EVERY_S = 0.1


class Admission:
    def __init__(
        self,
        intake: Intake,
        work: Dispatcher,
        results: ResultWriter,
        fleet: Fleet,
        load_backoff: LoadBackoff,
        polling: PollBackoff,
        listener: Listener,
        shares: Callable[[str], bool],
        clock: Callable[[], float],
    ) -> None:
        self._intake = intake
        self._work = work
        self._results = results
        self._fleet = fleet
        self._load_backoff = load_backoff
        self._polling = polling
        self._listener = listener
        self._shares = shares
        self._clock = clock
        self._right_of_way = RightOfWay(clock)
        self._scanned_at = self._reviewed_at = -math.inf

    def claim(self, room: int, loaded_key: str | None, *, arrived: bool) -> bool:
        """Take up to `room` sequences. Returns whether there is more to do at once."""
        more = self._take_share(room, loaded_key, arrived)
        if self._intake.news and (arrived or self._polling.hears_events(self._clock())):
            self._ring_for(self._intake.news)
        self._intake.news.clear()
        return more

    def _take_share(self, room: int, loaded_key: str | None, arrived: bool) -> bool:
        intake, jobs, now = self._intake, self._work.jobs, self._clock()
        spare = sum(job.sequences_left for job in jobs if is_background(job))
        interval = self._polling.delay(now) / 2 if room + spare > 0 else 1.0
        if (
            (arrived and room + spare > 0)
            or intake.has_unread
            or intake.glimpsed
            or now - self._scanned_at >= interval
        ):
            self._scanned_at = now
            # A listening peer is about to claim what is new. To race it would have both listen.
            patient = self._polling.standing_by and not (arrived or jobs)
            intake.scan(self._fleet.size, patient=patient)
            if intake.glimpsed:
                self._polling.hurry(now)
        overtaking = spare > 0 and self._other_work_waits()
        if overtaking:  # it is claimed as if the background jobs had already left
            jobs, room = [job for job in jobs if not is_background(job)], room + spare
        located = [job for job in jobs if job.weights]
        key, busy = located[-1].weights_key if located else loaded_key, bool(located)
        held = sum(job.sequences_left for job in jobs)
        reads_ahead = 0
        for _ in range(_CLAIMS_IN_A_TURN):
            if room <= 0 or self._work.has_suspect:
                return intake.has_unread
            first = intake.backlog.pick(
                key, busy=busy, takes=self._load_backoff.takes, now=now, shares=self._shares
            )
            if (first is None or is_background(first)) and intake.read_ahead():
                if (reads_ahead := reads_ahead + 1) > _READS_AHEAD:
                    return True
                continue
            if first and is_background(first) and (overtaking or self._right_of_way.needed):
                return intake.has_unread
            if (entry := first and self._ours(first, held)) is None:
                if first:  # look again soon, since peers' shares may leave it to us after all
                    self._polling.hurry(now)
                return intake.has_unread
            if job := intake.claim(entry):
                log.info("claimed request %r", job.file.request_id, extra=job.tag)
                self._work.add(job)
                self._listener.claimed()
                self._right_of_way.note([job])
                self._polling.active_at = now
                key, busy = job.weights_key, True
                held, room = held + job.sequences_left, room - job.sequences_left
        return True

    def make_way(self, *, for_sleep: bool) -> None:
        """Give background jobs back to the queue, with their tokens, if the engine is needed."""
        self._right_of_way.note(self._work.jobs)
        if for_sleep or self._right_of_way.needed:
            for job in list(filter(is_background, self._work.jobs)):
                self._work.hand_back(job)

    def _other_work_waits(self) -> bool:
        takes = self._load_backoff.takes
        first = self._intake.backlog.pick(None, busy=False, takes=takes, now=self._clock())
        return first is not None and not is_background(first)

    def _ours(self, first: Waiting, held: int) -> Waiting | None:
        """`first`, a turn of one of our sessions in its place, or None to leave it to a peer."""
        turn = self._intake.backlog.session_turn(first)
        if not held or self._clock() - first.open_at > balance.SHARE_WAIT_S:
            return turn or first
        peers = self._takers(first)
        if turn:
            return None if balance.is_much_busier(held, peers) else turn
        waiting = self._intake.sequences_waiting(first.weights_key)
        size = 1 + len(peers) / self._fleet.sampled_share
        return first if balance.is_under_share(held, waiting, peers, size) else None

    def _takers(self, first: Waiting) -> list[Peer]:
        """Some peers that could claim it.

        A peer whose weights could share our batch with it is taken to have a slot for it too.
        """
        key = first.weights_key
        sample = self._fleet.sample()
        return [
            as_peer(status)
            for status in (sample if is_background(first) else map(without_background, sample))
            if (not status.requests_held or self._go_together(key, status.weights_key))
            and key not in status.unloadable
        ]

    def _go_together(self, key: str, other: str | None) -> bool:
        return key == other or (other is not None and self._shares(key) and self._shares(other))

    def _ring_for(self, news: list[Waiting]) -> None:
        """Peers on this host may not be listening. Wake those that we leave these requests to."""
        backlog = self._intake.backlog
        left = [entry for entry in news if entry.request_id in backlog.entries]
        self._listener.ring({entry.owner for entry in left if entry.owner})
        if first := min((entry for entry in left if not entry.owner), default=None):
            held = sum(job.sequences_left for job in self._work.jobs)
            peers = [peer for peer in self._takers(first) if peer.sequences < max(1, held)]
            peers.sort(key=lambda peer: peer.sequences)
            self._listener.ring(peer.worker_id for peer in peers[: len(backlog.entries)])

    def review_claims(self, *, taking: bool) -> None:
        """Drop the jobs whose claims were taken away, and take on claims that peers have sent."""
        if self._clock() - self._reviewed_at < _REVIEW_EVERY_S:
            return
        self._reviewed_at = self._clock()
        if (on_disk := self._intake.own_claims()) is None:
            return
        for job in [job for job in self._work.jobs if job.file not in on_disk]:
            log.info("request %r was cancelled or taken over", job.file.request_id, extra=job.tag)
            self._work.drop(job)
            self._results.forget(job)
        known: set[RequestFile] = {job.file for job in self._work.jobs} | set(self._results.files)
        for file in sorted(on_disk - known, key=lambda file: file.name):
            if not taking:
                self._results.hand_back(file, None)
            elif given := self._intake.open_job(file, self._clock()):
                log.info("was given request %r", file.request_id, extra=given.tag)
                self._work.add(given)
