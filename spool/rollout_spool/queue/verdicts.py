"""What workers found when they proved their swaps, so that the next one need not prove it again.

swaps/<set-up>/ has a verdict for each card that has tried, and names the worker that is trying now.
A set-up's name is a hash of all that could change the verdict, so none of these goes out of date.
"""

from collections.abc import Collection

import msgspec

from rollout_spool.fs.layout import Spool
from rollout_spool.queue.roster import Roster

_PROVER = "prover"
_FAILURES_TO_BIND_OTHERS = 2  # one card that fails may just be faulty


class Verdict(msgspec.Struct, frozen=True):
    set_up: str
    card: str  # a hash of which devices it ran on
    passed: bool
    detail: str
    parts: list[str]  # of the set-up, that needed the proof
    worker_id: str


def ruling(verdicts: Collection[Verdict], card: str) -> Verdict | None:
    """A card goes by its own verdict, or else by the majority. None means that it should try."""
    if own := next((verdict for verdict in verdicts if verdict.card == card), None):
        return own
    passes = [verdict for verdict in verdicts if verdict.passed]
    failures = [verdict for verdict in verdicts if not verdict.passed]
    if len(passes) > len(failures):
        return passes[0]
    return failures[0] if len(failures) >= _FAILURES_TO_BIND_OTHERS else None


def read(spool: Spool, set_up: str) -> list[Verdict]:
    """A damaged file counts as no verdict."""
    folder, found = spool.swaps / set_up, []
    for card in sorted(spool.ids(folder.names())):
        verdict = folder.read_json(spool.file_name(card), Verdict)
        if verdict and (verdict.set_up, verdict.card) == (set_up, card):
            found.append(verdict)
    return found


def read_all(spool: Spool) -> list[Verdict]:
    return [verdict for set_up in spool.swaps.names() for verdict in read(spool, set_up)]


def write(spool: Spool, verdict: Verdict) -> None:
    spool.swaps.make()
    (folder := spool.swaps / verdict.set_up).make()
    spool.put(folder, spool.file_name(verdict.card), msgspec.json.encode(verdict))


def take_turn(spool: Spool, set_up: str, worker_id: str) -> str:
    """Returns the worker that is to prove it: this one, unless a live peer has begun.

    Two that replace a dead one at the same moment both prove it, which costs only time.
    """
    spool.swaps.make()
    (folder := spool.swaps / set_up).make()
    if spool.put_new(folder, _PROVER, worker_id.encode()):
        return worker_id
    holder = (folder.read(_PROVER) or b"").decode(errors="replace")
    if holder in spool.workers.names():
        peer = Roster(spool).search([holder], lambda _: False)[holder]
        if peer and peer.alive:
            return holder
    spool.put(folder, _PROVER, worker_id.encode())
    return worker_id


def end_turn(spool: Spool, set_up: str) -> None:
    (spool.swaps / set_up).remove(_PROVER)
