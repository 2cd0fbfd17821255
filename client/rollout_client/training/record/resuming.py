"""After a restart, leaves in the record just the takes that led to the restored state.

That state may be on a line that the run had given up, whose files then come back.
"""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from rollout_client.training.record.folder import RecordFolder, tasks_in
from rollout_client.training.record.lines import Heading
from rollout_client.training.state import StreamOpening

_Files = dict[Path, Heading]


def resume(
    folder: RecordFolder, new: Heading, openings: Sequence[StreamOpening], open_tasks: Set[int]
) -> None:
    """`new` is the take that comes next. If this is cut short, it can be done again."""
    shown, abandoned = folder.files(new.run), folder.abandoned_files(new.run)
    files = shown | abandoned
    takes = {path: it for path, it in files.items() if (it.kind, it.name) == (new.kind, new.name)}
    if not (own := {path: it for path, it in takes.items() if _is_own(it, openings)}):
        return
    first_step = min(it.step for it in own.values())  # a stream that had no state may precede it
    present = {path: it for path, it in takes.items() if path in shown and it.step >= first_step}
    fork = min((it.take for path, it in present.items() if path not in own), default=math.inf)

    wanted: dict[int, tuple[Path, Set[int]]] = {}  # by take, with the tasks to leave out
    later_tasks, last_sound = set(open_tasks), -1
    for path, survives in _newest_first(own):
        take, tasks = own[path].take, tasks_in(path)
        if survives:
            if take < fork and path in shown and tasks.isdisjoint(later_tasks):
                last_sound = take
                break
            wanted[take] = path, tasks & later_tasks  # `unused` gave those back
        later_tasks |= tasks

    line = [new, *(own[path] for path, _ in wanted.values())]
    _sort_evaluations(folder, shown, abandoned, {it.weights_step: it.weights_id for it in line})
    for take in sorted({it.take for it in takes.values() if it.take > last_sound}):
        moved = {path: folder.abandon(path) for path, it in present.items() if it.take == take}
        if take in wanted:
            path, given_back = wanted[take]
            folder.bring_back(moved.get(path, path), own[path], given_back)


def _is_own(heading: Heading, openings: Sequence[StreamOpening]) -> bool:
    count = bisect(openings, heading.take, key=lambda opening: opening.first_take)
    return count > 0 and openings[count - 1].opened_at == heading.opened_at


def _newest_first(own: _Files) -> Iterator[tuple[Path, bool]]:
    """The fullest file of each take, and whether it survived the rollbacks of later takes."""
    ranked = sorted(own, key=lambda path: (own[path].take, own[path].time, path.stat().st_size))
    later, back_to = None, math.inf
    for path in reversed({own[path].take: path for path in ranked}.values()):
        take = own[path]
        if later and _goes_back(take, later):
            back_to = min(back_to, later.step)
        later = take
        yield path, take.step < back_to


def _goes_back(take: Heading, following: Heading) -> bool:
    if following.weights_step == take.weights_step and following.weights_id != take.weights_id:
        return True
    return following.step < take.step


def _sort_evaluations(
    folder: RecordFolder, shown: _Files, abandoned: _Files, weights_ids: dict[int, str]
) -> None:
    """`weights_ids` are those of the surviving line, by step."""
    kept = set()
    for path, it in [*shown.items(), *sorted(abandoned.items(), key=lambda each: -each[1].time)]:
        if it.kind != "evaluation" or it.weights_step not in weights_ids:
            continue
        if it.weights_id != weights_ids[it.weights_step]:
            if path in shown:
                folder.abandon(path)
        elif (it.name, it.step) not in kept:
            kept.add((it.name, it.step))
            if path in abandoned:
                folder.bring_back(path, it)
