"""How old a result's tokens are: in steps along its run's surviving line, or else in versions."""

from msgspec.structs import replace

from rollout_spool.checkpoints import manifest
from rollout_spool.checkpoints.history import History
from rollout_spool.errors import RequestError, ResultError
from rollout_spool.fs.files import list_names
from rollout_spool.records.result import Result, Span


def place_on_line(result: Result, history: History) -> None:
    """Mark what has been abandoned, and add the steps that an earlier release's worker left out."""
    fates: dict[tuple[str | None, int | None, int | None], tuple[int | None, bool]] = {}

    def fate(
        weights_id: str | None, step: int | None, version: int | None
    ) -> tuple[int | None, bool]:
        if (key := (weights_id, step, version)) not in fates:
            fates[key] = (
                history.step_of(weights_id, None) if step is None else step,
                history.abandons(*key),
            )
        return fates[key]

    def placed(span: Span) -> Span:
        step, abandoned = fate(span.weights_id, span.step, span.weights_version)
        return replace(span, step=step, abandoned=abandoned)

    result.step, abandoned = fate(result.weights_id, result.step, result.weights_version)
    if result.weight_spans is not None:
        result.weight_spans = [[list(map(placed, s)) for s in row] for row in result.weight_spans]
        abandoned = any(span.abandoned for span in result.sources())
    result.abandoned = abandoned


def oldest_step(result: Result, history: History) -> int | None:
    """None if any token is from weights that are not on the line."""
    points = {(span.weights_id, span.step) for span in result.sources()}
    steps = [step for point in points if (step := history.step_of(*point)) is not None]
    return min(steps, default=history.step) if len(steps) == len(points) else None


def check(result: Result, history: History | None, max_staleness: int) -> None:
    location = result.weights_dir or ""
    if (version := result.oldest_version) is None:
        raise RequestError(f"`max_staleness` needs published weights, and {location} is not")
    if history is None:
        newest = max([version, *manifest.versions_in(list_names(manifest.run_of(location)))])
        age, why = (
            newest - version,
            f"version {version}, which is {newest - version} behind version {newest}",
        )
    elif (step := oldest_step(result, history)) is not None:
        age, why = (
            history.step - step,
            f"step {step}, which is {history.step - step} behind step {history.step}",
        )
    elif result.abandoned:
        age, why = max_staleness + 1, "weights that a rollback has abandoned"
    else:
        age, why = max_staleness + 1, f"version {version}, which is before the run's known steps"
    if age > max_staleness:
        message = (
            f"request {result.request_id} has tokens from {why}; max_staleness is {max_staleness}"
        )
        raise ResultError(message, "stale_result", request_id=result.request_id)
