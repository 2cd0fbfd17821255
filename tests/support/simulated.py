"""An engine with a GPU's costs and none of its work, which draws token by token.

A prompt's first id is the typical length of its samples, and its second how widely they spread, in
percent. Each token follows from the seed and its position, so a test can check a sample that many
workers drew. A step sleeps for as long as `engine_args` say that it costs. With a `gate` there,
every sample stands still at its tenth token until that file exists.
"""

import math
import os
import random
import struct
import time
from pathlib import Path

from rollout_worker import Sample
from tests.support.scripted import ScriptedEngine, tokens_for

NAME = f"{__name__}:SimulatedEngine"
COSTS = {"step_s": 0.004, "sequence_s": 0.0001, "prompt_token_s": 0.00005}

_BLOCK = 16  # tokens in a block of the prefix cache
_GATE_AT = 10
_COUNTS = struct.Struct("<QQ")


def length_of(prompt, seed):
    return max(1, round(prompt[0] * math.exp(random.Random(seed).gauss(0, prompt[1] / 100))))


def totals(folder):
    """The tokens that all engines with `counts=folder` have drawn, and have read in prompts."""
    counts = [_COUNTS.unpack(data) for p in Path(folder).iterdir() if (data := p.read_bytes())]
    return sum(drawn for drawn, _ in counts), sum(read for _, read in counts)


class _Row:
    def __init__(self, sequence):
        whole = length_of(sequence.prompt, sequence.seed)
        end = min(whole, sequence.resumed + sequence.max_tokens)
        self.sequence, self.reason = sequence, "stop" if end == whole else "length"
        self.tokens = tokens_for(sequence.seed, end)[sequence.resumed :]
        self.logprobs = []

    def sample(self, start=0):
        tokens = self.tokens[start : len(self.logprobs)]
        return Sample(self.sequence.id, tokens, self.logprobs[start:], self.reason)


class SimulatedEngine(ScriptedEngine):
    name = "simulated"

    def __init__(self, settings):
        super().__init__(settings)
        slowness = self.args.get("slowness", 1)
        self.costs = {name: slowness * self.args.get(name, cost) for name, cost in COSTS.items()}
        self.max_model_len = self.args.get("context", self.max_model_len)
        self.cached, self.unread, self.due = set(), 0, 0.0
        self.drawn = self.read = 0
        folder = self.args.get("counts")
        self.counts = folder and os.open(f"{folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT)

    def load(self, model, same_base):
        super().load(model, same_base)
        self.cached.clear()
        time.sleep(self.args.get("load_s", 0))

    def can_resume(self, sampling):
        return True

    def progress(self):
        return {key: len(row.logprobs) for key, row in self.running.items()}

    def unfinished(self, known):
        return [self.running[key].sample(count) for key, count in known.items()]

    def add(self, sequences):
        for sequence in sequences:
            self.running[sequence.id] = _Row(sequence)
            self.unread += len(sequence.prompt) - self.cache(sequence.prompt)

    def cache(self, tokens):
        """Returns how many of the tokens were cached already."""
        key = hits = 0
        for start in range(0, len(tokens) - _BLOCK + 1, _BLOCK):
            key = hash((key, *tokens[start : start + _BLOCK]))
            hits += key in self.cached
            self.cached.add(key)
        return hits * _BLOCK

    def step(self):
        costs, finished = self.costs, []
        rows = list(self.running.values())
        if (gate := self.args.get("gate")) and not os.path.exists(gate):
            rows = [row for row in rows if row.sequence.resumed + len(row.logprobs) < _GATE_AT]
        cost = costs["step_s"] + costs["sequence_s"] * len(self.running)
        # A millisecond of slack absorbs the lateness of the last sleep.
        self.due = max(self.due, time.monotonic() - 0.001) + cost
        self.due += costs["prompt_token_s"] * self.unread
        self.drawn, self.read = self.drawn + len(rows), self.read + self.unread
        self.unread, logprob = 0, -float(self.args.get("value", self.value))
        for row in rows:
            row.logprobs.append(logprob)
            if len(row.logprobs) == len(row.tokens):
                finished.append(row)
        for row in finished:
            del self.running[row.sequence.id]
            self.cache(row.sequence.prompt + row.tokens)
        if self.counts:
            os.pwrite(self.counts, _COUNTS.pack(self.drawn, self.read), 0)
        time.sleep(max(0, self.due - time.monotonic()))
        return [row.sample() for row in finished]
