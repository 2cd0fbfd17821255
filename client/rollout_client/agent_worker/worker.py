"""An agent worker's loop: it claims orders, has its players run them, and settles them."""

import logging
import math
import os
import random
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec

from rollout_client.agent_worker import rules
from rollout_client.agent_worker.messages import OrderEnded
from rollout_client.agent_worker.player import WORKER_WAIT_S
from rollout_client.agent_worker.players import Players
from rollout_client.rollouts.journal_file import JournalFile
from rollout_client.rollouts.order import Order
from rollout_client.rollouts.order_file import OrderFile
from rollout_spool import __version__
from rollout_spool.errors import describe
from rollout_spool.fs.layout import Spool, check_spool, spool_errors
from rollout_spool.fs.watch import Listing, poll_delay
from rollout_spool.launch.settings import new_worker_id
from rollout_spool.queue import claims, orders, progress
from rollout_spool.queue.claims import RequestFile
from rollout_spool.queue.heartbeat import RecentError, pid_space, read_part
from rollout_spool.queue.heartbeat_writer import Heartbeat
from rollout_spool.queue.orders import AgentStatus, OrderRecord, StoredError
from rollout_spool.queue.recovery import ClaimRecovery, Peers
from rollout_spool.queue.roster import Roster
from rollout_spool.queue.streams import RolloutId

log = logging.getLogger(__name__)

_LONGEST_SLEEP_S = 0.1
_STUCK_S = 120.0
_PEERS_ASKED = 8
_OVERDUE_S = 1.0  # an order that peers have left for this long goes to whoever has room
_TROUBLE_GAP_S = 10.0  # trouble that comes back within this has gone on all along
_SOUND = ".sound"  # ends the second mark of a worker that was sound when it failed


class AgentWorker:
    def __init__(self, spool: Spool, function: str, max_rollouts: int, lease_s: float) -> None:
        self.worker_id = new_worker_id()
        self.size = 1  # of the function's fleet, as the recovery thread counts it
        self._spool, self._queue = spool, orders.queue_of(spool, function)
        self._function, self._max_rollouts = function, max_rollouts
        self._status = AgentStatus(
            worker_id=self.worker_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=pid_space(),
            version=__version__,
            lease_s=lease_s,
        )
        self._heartbeat = Heartbeat(self._queue, self._status, max(_STUCK_S, lease_s))
        self._folder = self._queue.claimed / self.worker_id
        self._requests, self._own = Listing(self._queue.requests), Listing(self._folder)
        self._peers, self._roster = Peers(self._queue, self.worker_id), Roster(self._queue)
        self._waiting: dict[str, float] = {}  # when each order was first seen in the queue
        self._given: list[RequestFile] = []  # claims that are not being played yet
        self._playing: dict[RolloutId, RequestFile] = {}
        self._crowds: dict[RequestFile, int] = {}  # the largest, for orders that have met a loss
        self._ended = deque[tuple[RequestFile, OrderRecord, bool]]()  # and whether we were sound
        self._undelivered: list[str] = []
        self._record = rules.TrackRecord()
        self._wake = threading.Event()
        self._stop_at, self._stop_cause = math.inf, ""
        self._busy_at = self._trouble_began = self._trouble_at = -math.inf

    def stop(self, cause: str, within_s: float) -> None:
        """Claim no more, and hand back what has not ended in `within_s`. For a signal handler."""
        self._stop_cause = self._stop_cause or cause
        self._stop_at = min(self._stop_at, time.monotonic() + within_s)

    def run(self) -> None:
        with spool_errors(self._spool):
            self._heartbeat.start()
            self._folder.make()
        log.info("agent worker %s plays %s on %s", self.worker_id, self._function, self._spool.root)
        roster, stopping = Roster(self._queue, fresh_status=False), threading.Event()
        recovery = ClaimRecovery(self._queue, self.worker_id, roster)
        threading.Thread(target=recovery.run, args=(self, stopping), daemon=True).start()
        players = Players(self._spool, self._function, self._wake)
        try:
            while self._turn(players):
                pass
            self._update(state="stopped", cause=self._stop_cause)
        except BaseException as error:
            self._update(state="failed", cause=describe(error))
            raise
        finally:
            stopping.set()
            players.close()
            with suppress(OSError):  # then peers will requeue them
                for file in claims.held_by(self._queue, self.worker_id):
                    self._hand_back(file)
                self._folder.remove_if_empty()
            self._update(exited=True, room=0, requests_held=0)
            self._heartbeat.stop(self._status)

    def _turn(self, players: Players) -> bool:
        """Returns False when it is time to exit."""
        self._wake.wait(poll_delay(time.monotonic() - self._busy_at, math.inf, _LONGEST_SLEEP_S))
        self._wake.clear()
        for news in players.news():
            if isinstance(news, OrderEnded):
                self._note_end(news)
            elif news.trouble:
                self._note_trouble(news.trouble)
        try:
            self._settle()
            self._review_claims(players)
            if players.has_started and not self._stop_cause:
                self._claim()
                self._start_given(players)
        except OSError as error:
            with suppress(OSError):
                check_spool(self._spool)
            log.warning("cannot use the spool, and will try again: %s", error)
            time.sleep(1)
        self._report(has_started=players.has_started)
        is_drained = self._stop_cause and not (self._playing or self._ended)
        return not is_drained and time.monotonic() < self._stop_at

    def _note_end(self, ended: OrderEnded) -> None:
        file, status = self._playing.pop(ended.rollout), self._status
        record = OrderRecord(file.request_id, None, ended.finished, ended.was_run, ended.failure)
        self._ended.append((file, record, self._record.is_sound))
        if ended.failure:
            self._record.failed(ended.rollout.task)
            error = RecentError(ended.rollout.name, ended.failure.code, ended.failure.message[:500])
            self._update(
                errors=status.errors + 1, recent_errors=(*status.recent_errors[-2:], error)
            )
        elif ended.finished and ended.was_run:
            self._record.succeeded()
            self._update(served=status.served + 1)

    def _note_trouble(self, trouble: StoredError) -> None:
        if (now := time.monotonic()) - self._trouble_at > _TROUBLE_GAP_S:
            self._trouble_began = now - WORKER_WAIT_S
            log.warning("rollouts are kept waiting: %s", trouble.rebuilt())
        self._trouble_at = now
        self._update(trouble=trouble, trouble_s=now - self._trouble_began)

    def _settle(self) -> None:
        while self._ended:
            file, record, was_sound = self._ended[0]
            record = msgspec.structs.replace(record)  # after an OSError, start from the original
            is_in_doubt = record.failure and not record.is_conclusive
            if is_in_doubt and (peer := self._second_opinion(record, was_sound=was_sound)):
                claims.hand_over(self._queue, file, peer)
            elif stem := claims.settle(self._queue, file, msgspec.json.encode(record)):
                self._undelivered.append(stem)
            self._ended.popleft()
            self._crowds.pop(file, None)
            self._busy_at = time.monotonic()
        claims.deliver(self._queue, self._undelivered)
        self._undelivered.clear()

    def _second_opinion(self, record: OrderRecord, *, was_sound: bool) -> str | None:
        """The peer that is to try a failed order next, if any.

        The record gets the error of a sound worker, since that of a broken one would mislead.
        """
        queue, order_id = self._queue, record.request_id
        for mark in [self.worker_id] + [self.worker_id + _SOUND] * was_sound:
            progress.mark_failed(queue, order_id, mark, msgspec.json.encode(record.failure))
        marks = progress.read(queue, order_id, "").failed_on
        if sound := sorted(mark for mark in marks if mark.endswith(_SOUND)):
            theirs = progress.why_failed(queue, order_id, sound[0], StoredError)
            record.failure, record.is_conclusive = theirs or record.failure, True
        others = [name for name in self._peers.ids() if name not in marks]
        seen = self._roster.search(others, lambda _: False)
        untried = self._statuses([name for name, peer in seen.items() if peer and peer.alive])
        return rules.next_to_try(untried, len(marks) - len(sound), len(sound))

    def _review_claims(self, players: Players) -> None:
        """A stream may cancel a claim. A peer may give us one, or take ours if we seemed dead."""
        try:
            names = self._own.poll()
        except OSError:
            self._folder.make()  # a peer removed it with our claims
            names = self._folder.names()
        if names is None:
            return
        files = set(claims.listed_in(self._folder, names))
        for rollout, file in list(self._playing.items()):
            if file not in files:
                players.drop(rollout)
                del self._playing[rollout]
        self._given = list(files - set(self._playing.values()))
        self._crowds = {file: crowd for file, crowd in self._crowds.items() if file in files}

    @property
    def _limit(self) -> int:
        return min([self._max_rollouts, *self._crowds.values()])

    def _claim(self) -> None:
        now, held = time.monotonic(), len(self._playing) + len(self._given)
        if held >= self._limit:
            return
        if (names := self._requests.poll()) is not None:
            self._waiting = {name: self._waiting.get(name, now) for name in self._queue.ids(names)}
        if not self._waiting:
            return
        count = min(self._wanted(held, now), self._limit - held)
        oldest = sorted(self._waiting, key=self._waiting.__getitem__)[: count * self.size]
        for order_id in random.sample(oldest, min(count, len(oldest))):  # or all race for the same
            del self._waiting[order_id]
            self._busy_at = now
            if file := claims.claim(self._queue, order_id, self.worker_id):
                self._given.append(file)

    def _wanted(self, held: int, now: float) -> int:
        ids = self._peers.ids()
        asked = random.sample(ids, min(len(ids), _PEERS_ASKED))
        working = [peer for peer in self._statuses(asked) if peer.state != "failed"]
        if self._record.seems_broken and working:
            return int(not held and self._record.is_due_a_try(now))
        peers_hold = [peer.requests_held for peer in working if peer.room]
        peers = round(len(ids) * len(peers_hold) / len(asked)) if asked else 0
        overdue = sum(now - seen_at > _OVERDUE_S for seen_at in self._waiting.values())
        return max(overdue, rules.share(len(self._waiting), held, peers_hold, peers))

    def _statuses(self, worker_ids: list[str]) -> list[AgentStatus]:
        """Of those that are not on their way out."""
        statuses = (read_part(self._queue, name, AgentStatus) for name in worker_ids)
        return [it for it in statuses if it and not it.exited and it.state != "draining"]

    def _start_given(self, players: Players) -> None:
        while self._given and len(self._playing) < self._limit:
            if not self._start(self._given[-1], players):
                return
            self._given.pop()

    def _start(self, file: RequestFile, players: Players) -> bool:
        """False means that it must wait."""
        if (found := OrderFile.read(self._spool, file)) is None:
            self._ended.append((file, OrderRecord(file.request_id), False))  # it is sent again
            return True
        if found.order.rollout in self._playing:  # we have yet to see that one was replaced
            return False
        saved = progress.read(self._queue, file.request_id, "")
        order = self._adapted(found.order, saved.failed_on)
        if saved.losses:
            reached = len(JournalFile(self._spool, order.journals, order.number).calls)
            crowd = rules.largest_crowd(progress.losses_at(self._queue, file.request_id, reached))
            if crowd == 0:
                self._give_up(file, saved.losses)
                return True
            self._crowds[file] = crowd
            if len(self._playing) >= crowd:
                return False
            progress.mark(self._queue, file.request_id, "replayed", f"{reached}.{file.claim_id}")
        self._playing[order.rollout] = file
        players.play(order, resumes=found.resumes or bool(saved.losses))
        return True

    def _give_up(self, file: RequestFile, losses: int) -> None:
        message = (
            f"{losses} agent workers were lost while they held this rollout, the last ones with "
            "no other running and no progress; it may be taking down their hosts"
        )
        failure = StoredError("agent_failed", message)
        record = OrderRecord(file.request_id, failure=failure, is_conclusive=True)
        self._ended.append((file, record, False))

    def _adapted(self, order: Order, failed_on: frozenset[str]) -> Order:
        """If we are broken, a fresh try would throw away all that a dead peer had played."""
        if any(mark.endswith(_SOUND) for mark in failed_on):  # it has had its fresh tries
            return msgspec.structs.replace(order, retries=0)
        has_peers = bool(self._peers.ids())
        return msgspec.structs.replace(order, spares_journal=has_peers and not failed_on)

    def _hand_back(self, file: RequestFile) -> None:
        if file not in self._crowds:  # it would take the blame, and has such a mark already
            progress.mark_lost(self._queue, file.request_id, file.claim_id)
        if not claims.hand_back(self._queue, file):
            claims.clear_late_progress(self._queue, file.request_id)

    def _report(self, *, has_started: bool) -> None:
        held, cause = len(self._playing) + len(self._given), None
        state = "busy" if held else "idle" if has_started else "starting"
        if self._stop_cause:
            state, cause = "draining", self._stop_cause
        elif self._record.seems_broken:
            state, cause = "failed", "its latest tasks have all failed"
        room = max(0, self._limit - held) if has_started else 0
        self._update(state=state, cause=cause, requests_held=held, room=room)
        self._update(is_sound=self._record.is_sound)
        self._heartbeat.report(self._status)

    def _update(self, **changes: Any) -> None:
        self._status = msgspec.structs.replace(self._status, **changes)
