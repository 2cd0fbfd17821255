"""The `Crew` that leaves a stream's rollouts to agent workers."""

import time
from collections import deque
from typing import Any, NamedTuple

from rollout_client.rollouts import portable
from rollout_client.rollouts.crew_watch import CrewWatch
from rollout_client.rollouts.failure_log import FailureLog
from rollout_client.rollouts.journal_file import JournalFile
from rollout_client.rollouts.order import Order, Outcome
from rollout_client.rollouts.order_file import OrderFile
from rollout_spool.errors import RolloutError
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool
from rollout_spool.fs.watch import Listing
from rollout_spool.queue import claims, orders, streams
from rollout_spool.queue.orders import OrderRecord
from rollout_spool.queue.streams import TaskId

_POLL_S = 0.01
_AUDIT_EVERY_S = 10.0


class _Sent(NamedTuple):
    order_id: str
    order: Order
    is_adopted: bool = False


class RemoteCrew:
    """For the stream's thread. It has no thread of its own, since agent workers don't need it."""

    def __init__(self, spool: Spool, name: str, function: str, worker_wait_s: float) -> None:
        self._spool, self._queue = spool, orders.queue_of(spool, function)
        self._watch, self._failures = CrewWatch(spool, name, function, worker_wait_s), FailureLog()
        self._results = Listing(self._queue.results)
        self._sent: dict[TaskId, dict[int, _Sent]] = {}
        self._stored: set[TaskId] = set()  # tasks whose file has just been written
        self._answered, self._outcomes = deque[_Sent](), deque[Outcome]()
        self._audited_at = time.monotonic()
        self._inherited: dict[TaskId, dict[str, OrderFile | None]] = {}  # by the order's id
        self._inherit(name)

    def play(self, order: Order, task: Any) -> None:
        rollout = order.rollout
        if order.number in self._sent.get(rollout.task, ()):
            return
        inherited = self._inherited.get(rollout.task, {})
        earlier = {i: file for i, file in inherited.items() if orders.parse(i) == rollout}
        kept = next((i for i, file in earlier.items() if file and _holds(file.order, order)), None)
        orders.withdraw(self._queue, [order_id for order_id in earlier if order_id != kept])
        for order_id in earlier:
            del inherited[order_id]
        journal = JournalFile(self._spool, order.journals, order.number)
        finished = None if kept else journal.finished()
        if finished and all(map(order.names, finished.origins)):
            self._outcomes.append(Outcome(rollout, finished, was_run=False))
            return
        self._store(order, task)  # for an adopted order too, since a power cut may have emptied it
        sent = _Sent(kept or f"{rollout.name}.{nonce()}", order, is_adopted=bool(kept))
        if not kept:
            data = OrderFile(order, resumes=bool(earlier) or journal.exists).encode(self._spool)
            name = self._queue.file_name(sent.order_id)
            self._queue.put(self._queue.requests, name, data, sync=False)
        self._sent.setdefault(rollout.task, {})[order.number] = sent

    def stop(self, task: TaskId) -> None:
        """The worker that has an order removes its turn's request."""
        self._stored.discard(task)
        self._outcomes = deque(each for each in self._outcomes if each.rollout.task != task)
        sent = [each.order_id for each in self._sent.pop(task, {}).values()]
        orders.withdraw(self._queue, [*sent, *self._inherited.pop(task, ())])

    def next_outcome(self, seconds: float) -> Outcome | None:
        until = time.monotonic() + seconds
        while not self._outcomes:
            if self._answered or self._find_answers():
                self._collect(self._answered[0])
                self._answered.popleft()
            elif (left_s := until - time.monotonic()) > 0:
                time.sleep(min(left_s, _POLL_S))
            else:
                return None
        return self._outcomes.popleft()

    def trouble_since(self, moment: float) -> RolloutError | None:
        return self._watch.trouble_since(moment) if self._sent else None

    def close(self) -> None:
        """Agent workers go on."""

    def _inherit(self, name: str) -> None:
        """An order that has ended needs no adopting. Its journal tells, or else it is sent anew."""
        queue, files = self._queue, dict[str, OrderFile | None]()
        order_ids = orders.of_stream(claims.all_ids(queue), name)
        for place in (place for _ in range(2) for place in claims.open_requests(queue)):
            if place.request_id in order_ids and not files.get(place.request_id):
                files[place.request_id] = OrderFile.read(self._spool, place)
        for order_id in order_ids.keys() - files.keys():
            claims.remove_result(queue, order_id)
        for order_id, file in files.items():
            self._inherited.setdefault(order_ids[order_id].task, {})[order_id] = file

    def _store(self, order: Order, task: Any) -> None:
        if (task_id := order.rollout.task) not in self._stored:
            data = portable.pack(task, f"tasks[{task_id.place}]")
            folder = order.journals.within(self._spool)
            self._spool.put(folder, streams.TASK_FILE, data, sync=False)
            self._stored.add(task_id)

    def _find_answers(self) -> bool:
        """An order that has vanished counts as answered, so that it is sent again."""
        answered = set(self._queue.ids(self._results.poll() or []))
        is_audit = time.monotonic() - self._audited_at > _AUDIT_EVERY_S
        if answered or is_audit:
            sent = {it.order_id: it for task in self._sent.values() for it in task.values()}
            if is_audit:
                answered |= sent.keys() - claims.unfinished_ids(self._queue)
                self._audited_at = time.monotonic()
            self._answered += (each for order_id, each in sent.items() if order_id in answered)
        return bool(self._answered)

    def _collect(self, sent: _Sent) -> None:
        queue, rollout = self._queue, sent.order.rollout
        if self._sent.get(rollout.task, {}).get(rollout.number) is not sent:  # it was stopped
            return
        record = queue.results.read_json(queue.file_name(sent.order_id), OrderRecord)
        outcome = self._outcome(sent, record or OrderRecord(sent.order_id))
        claims.remove_result(queue, sent.order_id)
        self._outcomes.append(outcome)
        self._stored.discard(rollout.task)
        del self._sent[rollout.task][rollout.number]
        if not self._sent[rollout.task]:
            del self._sent[rollout.task]

    def _outcome(self, sent: _Sent, record: OrderRecord) -> Outcome:
        order, rollout = sent.order, sent.order.rollout
        if record.finished:
            finished = JournalFile(self._spool, order.journals, order.number).finished()
            # An adopted order began long ago, so it can't show that the environment works now.
            return Outcome(rollout, finished, was_run=record.was_run and not sent.is_adopted)
        if record.failure is None:
            return Outcome(rollout)
        error = record.failure.rebuilt()
        self._failures.show(rollout, error)
        return Outcome(rollout, error=error, is_conclusive=record.is_conclusive)


def _holds(earlier: Order, order: Order) -> bool:
    """Whether an order from before a restart asks for the same, on weights that are still fresh."""
    same = "journals", "seed", "options", "retries", "timeout_s"
    if any(getattr(earlier, name) != getattr(order, name) for name in same):
        return False
    if order.line is None or earlier.line is None:
        return earlier == order
    return any(point.weights_id == earlier.weights_id for point in order.line)
