"""A stream's requests in the spool: sent, adopted after a restart, waited for and removed."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from rollout_client.core.deadline import Deadline
from rollout_client.core.submission import Submission, forget
from rollout_client.core.submitter import Submitter
from rollout_client.core.waiter import Waiter
from rollout_client.publishing.publisher import Published
from rollout_spool.checkpoints.history import History
from rollout_spool.fs.layout import Spool
from rollout_spool.queue import claims, streams
from rollout_spool.queue.streams import GroupId


class GroupRequests:
    def __init__(self, spool: Spool, name: str, new_waiter: Callable[[], Waiter]) -> None:
        self.under_way: dict[int, tuple[GroupId, Submission]] = {}  # by the prompt's index
        self._spool = spool
        self._name = name
        self._submitter = Submitter(spool)
        self._new_waiter = new_waiter
        self._waiter = new_waiter()
        self._adopted: dict[str, bool] = {}
        self._inherited: dict[int, dict[str, GroupId]] = defaultdict(dict)  # by index, then by id
        for request_id in claims.all_ids(spool):
            if (group := streams.parse(request_id)) and group.stream == name:
                self._inherited[group.place][request_id] = group

    def start(self, index: int, content: str, fields: dict[str, Any], head: Published) -> None:
        """Adopt what an earlier trainer asked for this prompt, or else ask for it now."""
        earlier = self._inherited.pop(index, {})
        adopted = next((name for name, group in earlier.items() if group.content == content), None)
        self.remove(earlier.keys() - {adopted})
        if adopted:
            group, request_id, self._adopted[adopted] = earlier[adopted], adopted, True
        else:
            weights = streams.short_id(head.weights_id)
            group = GroupId(self._name, index, head.step or 0, weights, content)
            request_id = group.fresh()
            self._submitter.submit(
                fields | {"weights_dir": head}, None, split=False, fresh_id=request_id
            )
        self._expect(group, request_id)

    def drop_unusable(self, history: History, is_used: Callable[[int], bool]) -> None:
        """Remove the requests that name abandoned weights, or whose prompts have been used."""
        line = {(point.step, streams.short_id(point.weights_id)) for point in history.points}
        unusable = []
        for index, (group, submission) in list(self.under_way.items()):
            if (group.step, group.weights) not in line:
                self._waiter.drop(submission)
                del self.under_way[index]
                unusable.append(submission.request_id)
        for index, earlier in list(self._inherited.items()):
            for request_id, group in list(earlier.items()):
                if is_used(index) or (group.step, group.weights) not in line:
                    del earlier[request_id]
                    unusable.append(request_id)
            if not earlier:
                del self._inherited[index]
        self.remove(unusable)

    def next_ended(self, deadline: Deadline | None) -> tuple[int, Submission] | None:
        """Without a deadline it does not wait. The request stays under way until `done`."""
        if deadline is None:
            ended = self._waiter.poll(0)
        else:
            _, oldest = next(iter(self.under_way.values()))
            with self._waiter.naming_timeouts(oldest.request_id, deadline):
                ended = self._waiter.wait(deadline)
        group = ended and streams.parse(ended.request_id)
        return (group.place, ended) if group and ended else None

    def done(self, index: int) -> bool:
        """Returns whether the request was an earlier trainer's."""
        return self._adopted.pop(self.under_way.pop(index)[1].request_id, False)

    def wait_afresh(self) -> None:
        """After a wait was cut short, forget what it had heard. The spool has it all."""
        self.close()
        self._waiter = self._new_waiter()
        for group, submission in list(self.under_way.values()):
            self._expect(group, submission.request_id)

    def remove(self, request_ids: Collection[str], *, ended: bool = False) -> None:
        if request_ids and not ended:
            claims.cancel_parts(self._spool, request_ids)
        for request_id in request_ids:
            forget(self._spool, request_id)

    def remove_all(self) -> None:
        ours = ((name, streams.parse(name)) for name in claims.all_ids(self._spool))
        self.remove([name for name, group in ours if group and group.stream == self._name])

    def close(self) -> None:
        self._waiter.close()

    def _expect(self, group: GroupId, request_id: str) -> None:
        submission = Submission(self._spool, request_id, listed=True)
        self.under_way[group.place] = group, submission
        self._waiter.add(submission)
