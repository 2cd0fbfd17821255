"""A `Result` that an earlier release pickled looks for its classes here."""

from rollout_spool.records.result import Extras, Provenance, Result, Span

__all__ = ["Extras", "Provenance", "Result", "Span"]
