"""The maker of single-turn groups: one request for each prompt, whose samples are its group."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, cast

from rollout_client.core.build_request import is_chat
from rollout_client.core.deadline import Deadline
from rollout_client.core.durable import DurableRequest, DurableRequests
from rollout_client.core.probe import Probe
from rollout_client.core.waiter import Waiter
from rollout_client.training.groups import Again, DrawFrom, Ended, Failed, Group, Made
from rollout_client.training.position import Task
from rollout_spool.checkpoints.history import History
from rollout_spool.errors import (
    CancelledError,
    CollectTimeoutError,
    RequestError,
    RolloutError,
    SetupError,
    WorkerError,
)
from rollout_spool.fs.layout import Spool
from rollout_spool.queue import streams
from rollout_spool.queue.streams import GroupId
from rollout_spool.records.result import Result

_ADVICE = "take again"
_PROBE = "0" * 16  # in the place of a request's content

_Request = DurableRequest[GroupId]


class PromptGroups:
    """`task_at` gives an open task by its index, and `options` are those that all prompts share."""

    def __init__(
        self,
        spool: Spool,
        name: str,
        new_waiter: Callable[[], Waiter],
        options: dict[str, Any],
        task_at: Callable[[int], Task],
    ) -> None:
        def parse(request_id: str) -> GroupId | None:
            label = streams.parse(request_id)
            return label if label and label.stream == name else None

        self._name, self._options, self._task_at = name, options, task_at
        self._requests = DurableRequests(spool, new_waiter, parse)
        self._probe = Probe(self._requests, "prompt", _ADVICE)
        self._inherited = {request.label.place for request in self._requests.inherited}
        self._doubted: set[str] = set()  # requests whose errors may have a cause that has passed
        self._retried: set[int] = set()  # prompts that have had a second try on newer weights
        self._newest: DrawFrom | None = None
        self._on_the_newest: set[int] = set()  # prompts that began after the weights last changed
        self.last_started: _Request | None = None
        self._in_good_time: set[str] = set()  # requests that were sent while the fleet served

    @property
    def under_way(self) -> Mapping[int, int]:
        labels = (request.label for request in self._requests.under_way.values())
        return {label.place: label.step for label in labels if label.content != _PROBE}

    @property
    def set_aside(self) -> Set[int]:
        return frozenset()  # a test prompt shows at once whose fault a failure is

    def start(self, task: Task, source: DrawFrom) -> Failed | None:
        self._note_weights(source)
        label = self._label(task.index, task.content, source)
        if task.index in self._inherited:  # an earlier process may have had other options
            self._requests.sweep(lambda it: it.place == task.index and it.work != label.work)
            self._inherited.remove(task.index)
        try:
            self.last_started = self._requests.start(label, self._fields(task, source))
        except RequestError as error:  # the options were checked when the stream was made
            return Failed(task.index, error)
        self._on_the_newest.add(task.index)
        return None

    def next_ended(self, source: DrawFrom, deadline: Deadline, *, wait: bool) -> Ended | None:
        self._note_weights(source)
        requests = self._requests
        ended = requests.next_ended(deadline, _ADVICE) if wait else requests.poll()
        return self._outcome(ended, source, deadline) if ended else None

    def draw_apart(
        self, task: Task, source: DrawFrom, deadline: Deadline
    ) -> tuple[_Request, Result]:
        """Samples that are for no group. The request has left the spool when this returns."""
        label = self._label(task.index, _PROBE, source)
        request = self._requests.start(label, self._fields(task, source))
        try:
            self._requests.wait_for(request, deadline, _ADVICE)
            return request, request.result()
        finally:
            self._requests.release([request])

    def drop_unusable(self, line: History, is_used: Callable[[int], bool]) -> None:
        named = {(point.step, streams.short_id(point.weights_id)) for point in line.points}
        self._requests.sweep(lambda it: is_used(it.place) or (it.step, it.weights) not in named)
        self._doubted &= self._requests.under_way.keys()
        self._in_good_time &= self._requests.under_way.keys()
        self._on_the_newest = {index for index in self._on_the_newest if not is_used(index)}

    def reject(self, stored: object) -> None:
        self.release([stored])

    def release(self, groups: Iterable[object]) -> None:
        self._requests.release(cast(Iterable[_Request], groups))

    def recover(self, error: BaseException) -> None:
        self._requests.stop_waiting()
        if isinstance(error, RolloutError) and not isinstance(error, CollectTimeoutError):
            self._doubted = set(self._requests.under_way)

    def close(self) -> None:
        self._requests.stop_waiting()

    def remove_all(self) -> None:
        self._requests.sweep_all()

    def _note_weights(self, source: DrawFrom) -> None:
        """The same weights are no change if they are published again, with no others between."""
        last = self._newest or source
        is_next = (source.version or 0) - (last.version or 0) in (0, 1)
        if not (is_next and source.weights_id == last.weights_id):
            self._on_the_newest.clear()
            self._requests.sweep(lambda it: it.content == _PROBE)
        self._newest = source

    def _outcome(self, ended: _Request, source: DrawFrom, deadline: Deadline) -> Ended:
        index = ended.label.place
        if ended.label.content == _PROBE:  # the wait for it timed out, and `_failed` reads it
            return Again(index)
        try:
            result = ended.result()
            if result.skipped_prompts:
                raise RequestError("it is too long for the context", "prompt_too_long")
        except (WorkerError, SetupError):  # the request is still there
            raise
        except RolloutError as error:
            return self._failed(ended, error, source, deadline)
        self._retried.discard(index)
        self._requests.keep(ended)
        group = Group.of(self._task_at(index), result)
        return Made(group, {span.origin for span in result.sources()}, ended)

    def _failed(
        self, ended: _Request, error: RolloutError, source: DrawFrom, deadline: Deadline
    ) -> Ended:
        task = self._task_at(index := ended.label.place)
        probe = self._label(index, _PROBE, source), self._fields(task, source), deadline
        chat = is_chat(task.fields()["prompts"][0])
        if ended.inherited or ended.request_id in self._doubted or error.code == "unknown_request":
            self._requests.release([ended])  # it may come from an earlier process or fleet
            return Again(index)
        may_be_the_weights = error.fault not in ("prompt", "caller")
        if may_be_the_weights and index not in self._on_the_newest:
            self._requests.release([ended])
            return self._try_on_the_newest(task, source, deadline)
        if error.code == "deadline_exceeded" and ended.request_id not in self._in_good_time:
            # The fleet may have been away. Send it again, with a test prompt right behind it.
            self._requests.release([ended])
            if failed := self.start(task, source):
                return failed
            again = cast(_Request, self.last_started)
            self._probe.run(*probe, chat=chat)
            self._in_good_time.add(again.request_id)
            return Again(index)
        proof = None
        try:
            if error.code in ("unsupported", "image_unreadable"):  # a probe has no images
                raise error
            if not isinstance(error, CancelledError):
                proof = self._probe.confirm(error, *probe, chat=chat)
        except (CollectTimeoutError, WorkerError):  # the next call meets this error again
            raise
        except RolloutError:
            self._requests.release([ended])
            raise
        self._requests.release([ended])
        is_newer = proof and source.fresh and (proof.weights_version or 0) > (source.version or 0)
        if may_be_the_weights and is_newer:  # another thread has published meanwhile
            return Again(index)
        self._retried.discard(index)
        return Failed(index, error)

    def _try_on_the_newest(self, task: Task, source: DrawFrom, deadline: Deadline) -> Ended:
        """A test prompt goes to the newest weights, so it can't judge a failure on older ones.

        Weights change between takes. So a prompt that fails twice is waited for within this one.
        """
        if task.index not in self._retried:
            self._retried.add(task.index)
            return Again(task.index)
        if failed := self.start(task, source):
            return failed
        self._requests.wait_for(again := cast(_Request, self.last_started), deadline, _ADVICE)
        if isinstance(outcome := self._outcome(again, source, deadline), Made):
            self._retried.clear()  # the older weights were at fault, so the rest need no such wait
        return outcome

    def _label(self, index: int, content: str, source: DrawFrom) -> GroupId:
        return GroupId(self._name, index, source.step, source.short_id, content)

    def _fields(self, task: Task, source: DrawFrom) -> dict[str, Any]:
        fields = self._options | task.fields() | {"seed": task.seed}
        fields["weights_dir"] = source.weights_dir
        return fields if source.fresh else fields | {"weights_id": source.weights_id}
