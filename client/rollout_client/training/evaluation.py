"""`client.evaluate`: a group for every task, on fixed weights, beside whatever else runs."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from rollout_client.core import pinning
from rollout_client.core.deadline import Deadline
from rollout_client.core.digests import fingerprint, seed_from
from rollout_client.core.waiter import Waiter
from rollout_client.training import schedule
from rollout_client.training.groups import DrawFrom, Failed, Group, Made, Maker, start_tasks
from rollout_client.training.lease import StreamLease
from rollout_client.training.position import Position
from rollout_client.training.recipe import Recipe
from rollout_client.training.record.recorder import ScoreRecorder
from rollout_client.training.state import label, new_state
from rollout_spool.checkpoints import weights
from rollout_spool.errors import CollectTimeoutError, printable
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.queue import streams

log = logging.getLogger(__name__)

_TASKS_AT_ONCE = 256


class Evaluation:
    """All that it has drawn stays in the spool until it ends, so a restart goes on with it.

    Its name there includes its weights, so no other weights' work can be mistaken for its own.
    """

    def __init__(
        self,
        spool: Spool,
        new_waiter: Callable[[], Waiter],
        tasks: Iterable[Any],
        weights_dir: str | os.PathLike[str],
        name: str,
        recipe: Recipe,
        record_in: str | os.PathLike[str] | None,
    ) -> None:
        self.future: Future[list[Group]] = Future()
        self._spool, self._exits, self._until_cancelled = spool, ExitStack(), Deadline(None)
        self.future.add_done_callback(lambda _: self._until_cancelled.expire())
        location = weights.locate(os.path.expanduser(weights_dir), os.getcwd())
        weights_id = (found := weights.identify(location, spool.root)).weights_id
        if (named := getattr(weights_dir, "weights_id", weights_id)) != weights_id:
            raise weights.changed_error(location, named, weights_id)
        self._source = DrawFrom(location, weights_id, short_id := fingerprint(weights_id)[:12])
        self._name = f"{streams.check_name(name, spare=13)}.{short_id}"
        labels = {key: label(value) for key, value in recipe.settings.items()}
        if (seed := recipe.settings.get("seed")) is None:  # the same for all weights
            seed = seed_from(fingerprint(name))
        self._state = new_state(labels | {"weights_id": weights_id}, int(seed))
        self._position = Position(tasks, recipe.columns, self._state)
        self._new_maker = partial(recipe.maker, spool, self._name, new_waiter, self._position)
        self._lease = StreamLease(spool, self._name)
        self._groups: dict[int, Group] = {}
        self._recorder = ScoreRecorder(spool, record_in, name, found)

    def start(self) -> Future[list[Group]]:
        """The weights are pinned before this returns, so the next publish can't prune them."""
        self._exits.enter_context(pinning.pinned(self._spool, self._source.weights_dir))
        threading.Thread(target=self._run, name="rollout-evaluation", daemon=True).start()
        return self.future

    def _run(self) -> None:
        with suppress(InvalidStateError):  # it has been cancelled
            try:
                with self._exits, spool_errors(self._spool):
                    groups = self._evaluate()
            except BaseException as error:
                log.warning("the evaluation %s failed: %s", self._name, printable(str(error)))
                self.future.set_exception(error)
            else:
                self.future.set_result(groups)

    def _evaluate(self) -> list[Group]:
        with self._lease.held(self._state, has_state=False), closing(self._new_maker()) as maker:
            while not self.future.cancelled() and self._admit(maker):
                with suppress(CollectTimeoutError):  # it has been cancelled
                    self._receive(maker)
        if not self.future.cancelled():
            self._recorder.write()
        if self._lease.is_ours():
            maker.remove_all()
            self._lease.remove()
        return [self._groups[index] for index in sorted(self._groups)]

    def _admit(self, maker: Maker) -> bool:
        """False means that every task has its group."""
        busy = {*maker.under_way, *maker.set_aside}
        room = _TASKS_AT_ONCE + schedule.spare_room(len(maker.set_aside), 1) - len(busy)
        for failed in start_tasks(maker, self._position, self._source, busy, room):
            self._fail(failed)
        return bool(self._position.open)

    def _receive(self, maker: Maker) -> None:
        ended = maker.next_ended(self._source, self._until_cancelled, wait=True)
        if isinstance(ended, Made):
            self._groups[ended.group.index] = ended.group
            self._recorder.made(ended)
            self._position.close(ended.group.index)
            return
        self._lease.check()
        if isinstance(ended, Failed):
            self._fail(ended)

    def _fail(self, failed: Failed) -> None:
        message = printable(failed.error.message)
        log.warning("task %d of the evaluation %s failed: %s", failed.index, self._name, message)
        task = self._position.open.pop(failed.index)
        self._recorder.failed(task, failed.error)
        self._groups[failed.index] = Group.of(task, rewards=[], error=failed.error)
