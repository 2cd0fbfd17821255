"""A claimed request: its sequences and their seeds, and the result that they add up to."""

import hashlib
import math
import secrets
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from rollout_spool.claims import RequestFile
from rollout_spool.errors import EngineError
from rollout_spool.manifest import run_of
from rollout_spool.request import Request
from rollout_spool.result import Extras, Provenance, Result
from rollout_spool.weights import Weights
from rollout_worker.ipc import Loaded, Output


def sequence_seed(request_seed: int, prompt: int, sample: int) -> int:
    """Hashed, since with `seed + sample` neighbouring seeds would share most of their streams."""
    digest = hashlib.blake2b(struct.pack("<3Q", request_seed, prompt, sample), digest_size=8)
    return int.from_bytes(digest.digest(), "little") >> 1


def line_of(request: Request, location: str) -> str:
    """Requests in one line can share a batch. The followers of a run are all in one."""
    return run_of(location) if request.follow else location


@dataclass(eq=False)
class Job:
    place: RequestFile
    request: Request
    digest: str
    location: str
    seen_at: float
    expires_at: float = math.inf  # by time.monotonic: a deadline runs on through a freeze
    weights: Weights | None = None  # None until they are found
    looking_since: float = math.inf
    looked_at: float = -math.inf
    weights_changes: int = 0
    run: int | None = None  # set while the engine has it
    attempt: int = 0
    company: float = math.inf  # how many jobs may run at once while this one does
    crashes_alone: int = 0
    load_seconds: float | None = None  # set if weights were loaded for it
    started_at: float = 0.0
    prompt_token_ids: list[list[int]] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    _samples: dict[int, dict[str, Any]] = field(default_factory=dict)  # by column of the result

    def __post_init__(self) -> None:
        # 53 bits survive a JSON reader that has only doubles.
        self.seed = secrets.randbits(53) if self.request.seed is None else self.request.seed
        asked = self.request
        self._columns = {  # of the result, and the field of an `Output` that each comes from
            column: name
            for column, name, wanted in (
                ("completions", "token_ids", True),
                ("logprobs", "logprobs", True),
                ("finish_reasons", "finish_reason", True),
                ("stop_reasons", "stop_reason", True),
                ("texts", "text", asked.return_text),
                ("top_logprobs", "top", asked.top_logprobs),
                ("kept_token_ids", "kept_ids", asked.return_kept_ids),
                ("weight_spans", "spans", asked.follow),
            )
            if wanted
        }

    @cached_property
    def line(self) -> str:
        return line_of(self.request, self.location)

    @property
    def sequences_left(self) -> int:
        return (
            self.request.sequences
            - len(self.skipped) * self.request.n_samples_per_prompt
            - len(self._samples)
        )

    def can_use(self, weights: Weights | None) -> bool:
        """Equal content will do, except that the spans of a follower must name the version."""
        if self.weights is None or weights is None:
            return False
        same_version = self.weights.version == weights.version or not self.request.follow
        return same_version and self.weights.weights_id == weights.weights_id

    def begin(self, run: int, now: float) -> list[int]:
        """Start an attempt, and return its sequences' seeds."""
        self.run, self.started_at = run, now
        self.attempt += 1
        return [sequence_seed(self.seed, *self._position(i)) for i in range(self.request.sequences)]

    def interrupt(self) -> None:
        self.run = None
        self.skipped = []
        self._samples.clear()

    def _position(self, index: int) -> tuple[int, int]:
        prompt, sample = divmod(index, self.request.n_samples_per_prompt)
        return self.request.first_prompt + prompt, sample

    def take(self, output: Output) -> None:
        """Check a sample and encode it now, so that a large result never takes one long pause."""
        if len(output.token_ids) != len(output.logprobs) or not math.isfinite(sum(output.logprobs)):
            raise self._fault(output)
        self._samples[output.index] = {
            column: msgspec.Raw(msgspec.json.encode(getattr(output, name)))
            for column, name in self._columns.items()
        }

    def _fault(self, output: Output) -> EngineError:
        where = "prompt {}, sample {}".format(*self._position(output.index))
        for position, logprob in enumerate(output.logprobs):
            if not math.isfinite(logprob):
                return EngineError(
                    f"the logprob of {where}, token {position} is {logprob}; the weights in "
                    f"{self.location} hold NaN or overflow in this dtype",
                    "nonfinite_logprob",
                )
        return EngineError(
            f"the engine gave {len(output.token_ids)} tokens and {len(output.logprobs)} logprobs "
            f"for {where}"
        )

    def result(self, loaded: Loaded, version: int | None, source: Provenance, now: float) -> Result:
        size, skipped = self.request.n_samples_per_prompt, set(self.skipped)
        rows = [
            [] if prompt in skipped else [self._samples[prompt * size + n] for n in range(size)]
            for prompt in range(len(self.request.prompts))
        ]
        columns: dict[str, Any] = {"texts": None}
        columns |= {
            name: [[sample[name] for sample in row] for row in rows] for name in self._columns
        }
        load_seconds = self.load_seconds or 0.0
        provenance = msgspec.structs.replace(
            source,
            attempt=self.attempt,
            first_prompt=self.request.first_prompt,
            queue_seconds=max(0.0, self.started_at - self.seen_at - load_seconds),
            load_seconds=load_seconds,
        )
        return Result(
            request_id=self.place.request_id,
            request_digest=self.digest,
            weights_dir=self.request.weights_dir,
            weights_id=loaded.weights_id,
            weights_version=version,
            witness_gap=loaded.witness_gap,
            seed=self.seed,
            skipped_prompts=self.skipped,
            metadata=self.request.metadata,
            n_samples_per_prompt=size,
            engine_reloaded=self.load_seconds is not None,
            generate_seconds=now - self.started_at,
            provenance=[provenance],
            extras=Extras(prompt_token_ids=self.prompt_token_ids),
            **columns,
        )
