"""Which running work to give away. Decisions only: no I/O.

Every sequence in an engine advances at one pace, and that pace slows as the batch grows. So a
fleet ends soonest when a token takes equally long on every worker, whatever their speeds.
"""

import bisect
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass

from rollout_worker import ipc

# Pairs of the sequences held and the seconds for each to draw a token, in order.
Curve = tuple[tuple[float, float], ...]

_MARGIN = 0.9  # a move must cut a job's time to this share, so that noise does not move it back
_LEAST_GAIN_S = 0.1
_LEAST_STEPS_LEFT = 256


@dataclass(frozen=True)
class Peer:
    worker_id: str
    sequences: int
    room: int
    curve: Curve


@dataclass(frozen=True)
class Movable:
    sequences: int
    prompt_tokens: int
    drawn_tokens: int
    max_tokens: int
    in_session: bool = False

    @property
    def steps_left(self) -> float:
        """A guess: the longest of its samples goes on for twice as long as it has run.

        A session's turn is mostly short, so it must first prove long to be moved from its history.
        """
        drawn = self.drawn_tokens / self.sequences
        least = 0 if self.in_session else _LEAST_STEPS_LEFT
        return min(self.max_tokens - drawn, max(2 * drawn, least))


class Speedometer:
    """How long a token takes in this engine, at each size of batch that it has lately run."""

    def __init__(self) -> None:
        self._readings: dict[int, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=5))
        self.curve: Curve = ()

    def record(self, work: ipc.Work) -> None:
        if work.tokens and work.seconds:
            sequences = work.sequence_seconds / work.seconds
            reading = work.sequence_seconds / work.tokens, sequences
            self._readings[int(sequences**2).bit_length()].append(reading)  # half an octave wide
            # The median leaves out the steps that also read prompts.
            middles = (statistics.median_low(r) for r in self._readings.values() if len(r) > 1)
            self.curve = tuple(sorted((round(n, 1), round(s, 6)) for s, n in middles))


def token_seconds(curve: Curve, sequences: float) -> float:
    """Interpolates between the measured sizes.

    Above them it assumes the worst. Below them it guesses that half of a step's time is fixed:
    a worker that has only ever run full batches must still see the gain in sharing one.
    """
    if sequences <= curve[0][0]:
        return curve[0][1] * (1 + sequences / curve[0][0]) / 2
    if sequences >= curve[-1][0]:
        return curve[-1][1] * sequences / curve[-1][0]
    at = bisect.bisect(curve, (sequences,))
    (low, faster), (high, slower) = curve[at - 1 : at + 1]
    return faster + (slower - faster) * (sequences - low) / (high - low)


def plan_moves(jobs: list[Movable], held: int, curve: Curve, peers: list[Peer]) -> dict[int, str]:
    """The jobs, by index, that would end sooner on a peer even though it must read them anew."""
    if not curve or not peers:
        return {}
    # Reading a token is taken to cost half of what drawing it does in the fullest batch.
    prefill_s = min(seconds / sequences for sequences, seconds in curve) / 2
    pace = token_seconds(curve, held)
    # Peers that are as slow as this worker are making the same moves.
    donors = 1 + sum(
        peer.sequences > 0 and token_seconds(peer.curve or curve, peer.sequences) > 0.95 * pace
        for peer in peers
    )
    given, to_read = dict.fromkeys(peers, 0), dict.fromkeys(peers, 0)
    moves = {}
    for index, job in sorted(enumerate(jobs), key=lambda j: j[1].drawn_tokens / j[1].sequences):
        tokens = job.prompt_tokens + job.drawn_tokens
        ends = {}
        for peer in (peer for peer in peers if given[peer] < peer.room):
            batch = peer.sequences + job.sequences + given[peer] * donors
            drawing_s = job.steps_left * token_seconds(peer.curve or curve, batch)
            ends[peer] = (to_read[peer] + tokens) * prefill_s + drawing_s
        here = job.steps_left * token_seconds(curve, held)
        if ends and ends[best := min(ends, key=ends.__getitem__)] + _LEAST_GAIN_S < _MARGIN * here:
            moves[index] = best.worker_id
            given[best] += job.sequences
            to_read[best] += tokens
            held -= job.sequences
    return moves
