"""A run's history: the weights of each step on its surviving line.

Each version that is published with a step carries the line up to itself. So the newest manifest
tells it all in one read, whatever has been pruned, and it changes together with the run's weights.
"""

import msgspec

REMEMBERED = 256  # steps


class Point(msgspec.Struct, frozen=True, array_like=True):
    """The same weights for the same step are one point, however often they are published."""

    step: int
    weights_id: str
    version: int  # the first that held it


class History(msgspec.Struct, frozen=True):
    points: list[Point]  # by step
    since: int  # it knows the fate of every version from this one on

    @property
    def step(self) -> int:
        return self.points[-1].step

    def step_of(self, weights_id: str | None, step: int | None) -> int | None:
        """The step of these weights, or None if they are not on the line.

        A worker of an earlier release names no step, and then the oldest that fits is taken.
        """
        fit = (p for p in self.points if p.weights_id == weights_id and step in (None, p.step))
        return next((point.step for point in fit), None)

    def abandons(self, weights_id: str | None, step: int | None, version: int | None) -> bool:
        known = version is not None and version >= self.since
        return known and self.step_of(weights_id, step) is None


def extended(earlier: History | None, point: Point) -> History:
    """The history once `point` is published. If its step has been reached, that is a rollback."""
    if earlier is None:
        return History([point], point.version)
    same = (p for p in earlier.points if (p.step, p.weights_id) == (point.step, point.weights_id))
    points = [*(p for p in earlier.points if p.step < point.step), next(same, point)]
    if len(points) > REMEMBERED:
        return History(points[1:], points[1].version)
    return History(points, earlier.since)
