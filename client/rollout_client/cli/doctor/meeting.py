"""Two doctors that find each other in a spool, and go through their trials in step."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from rollout_spool.fs.files import Folder, nonce
from rollout_spool.fs.layout import Spool

T = TypeVar("T")

_POLL_S = 0.002
_ANSWER_S = 60.0


class Meeting:
    """Each side writes its messages into a folder of its own. The one that `leads` sets up."""

    def __init__(self, spool: Spool, name: str) -> None:
        self.spool = spool
        self._prefix = f"doctor.{name}."
        self.own = self._theirs = spool.tmp / f"{self._prefix}{nonce()}"
        self._count = 0

    def join(self, patience_s: float) -> None:
        """A folder that a killed doctor left behind never greets this one."""
        self.own.make()

        def greeted() -> bool:
            for name in self.spool.tmp.names():
                if name.startswith(self._prefix) and (other := self.spool.tmp / name) != self.own:
                    (self.own / name).make()
                    if self.own.parts[-1] in other.names():
                        self._theirs = other
                        return True
            return False

        _wait_for(greeted, patience_s, "no other doctor came")

    @property
    def leads(self) -> bool:
        return self.own.parts < self._theirs.parts

    @property
    def arena(self) -> Folder:
        return self.own if self.leads else self._theirs

    def exchange(self, value: Any = None) -> Any:
        """Returns the other side's value, once it has come this far."""
        self._count += 1
        self.spool.put(self.own, name := f"said.{self._count}", msgspec.json.encode(value))

        def answer() -> bytes | None:
            return self._theirs.read(name) if name in self._theirs.names() else None

        return msgspec.json.decode(_wait_for(answer, _ANSWER_S, "the other doctor fell silent"))

    def leave(self) -> None:
        """Each removes the other's folder, since only it knows that it has read all there."""
        with suppress(OSError):
            self.spool.tmp.remove_tree(self._theirs.parts[-1])


def _wait_for(found: Callable[[], T | None], patience_s: float, failure: str) -> T:
    deadline = time.monotonic() + patience_s
    while not (value := found()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{failure} for {patience_s:.0f} s")
        time.sleep(_POLL_S)
    return value
