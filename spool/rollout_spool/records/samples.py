"""A request's samples so far, each a run of pieces that are already encoded.

Encoding a piece as it comes keeps a token at the size of its text, and a large result never takes
one long pause.
"""

from array import array

import msgspec
from msgspec import Raw

from rollout_spool.records.array_record import Tensor
from rollout_spool.records.result import Span

_decode_ids = msgspec.json.Decoder(list[int]).decode


class Piece(msgspec.Struct, omit_defaults=True):
    """The tokens `start` to `end` of one sample. A piece that starts at 0 begins it anew."""

    index: int  # prompt * n_samples_per_prompt + sample
    start: int
    end: int
    arrays: dict[str, Raw]  # by column of the result: a JSON array with an item for each token
    spans: list[Span] | None = None
    ending: dict[str, Raw] | None = None  # the columns that only a finished sample has
    tensors: dict[str, Tensor] = {}  # in the place of `arrays`, if its record is to be binary

    @property
    def token_ids(self) -> list[int]:
        if self.tensors:
            return array("i", self.tensors["completions"].data).tolist()
        return _decode_ids(self.arrays["completions"])


class Samples:
    def __init__(self) -> None:
        self.finished: dict[int, Piece] = {}  # each as one piece
        self.unfinished: dict[int, list[Piece]] = {}
        self.unfinished_tokens = 0

    def add(self, piece: Piece) -> None:
        earlier = self.unfinished.get(piece.index, [])
        if piece.start not in (0, earlier[-1].end if earlier else 0):
            raise ValueError(f"sample {piece.index} has no token {piece.start - 1} to go on from")
        self.discard(piece.index)
        pieces = earlier if piece.start else []
        pieces.append(piece)
        if piece.ending is None:
            self.unfinished[piece.index] = pieces
            self.unfinished_tokens += piece.end
        else:
            self.finished[piece.index] = joined(pieces)

    def discard(self, index: int) -> None:
        self.finished.pop(index, None)
        if pieces := self.unfinished.pop(index, None):
            self.unfinished_tokens -= pieces[-1].end

    def unfinished_ids(self) -> dict[int, list[int]]:
        return {
            index: [token for piece in pieces for token in piece.token_ids]
            for index, pieces in self.unfinished.items()
        }


def joined(pieces: list[Piece]) -> Piece:
    first, last = pieces[0], pieces[-1]
    if first is last:
        return first
    filled = [piece for piece in pieces if piece.end > piece.start]
    arrays = {
        name: Raw(b"[%b]" % b",".join(memoryview(piece.arrays[name])[1:-1] for piece in filled))
        for name in first.arrays
    }
    tensors = last.tensors | {  # only the last piece has routed experts
        name: Tensor(t.dtype, t.row_shape, b"".join(piece.tensors[name].data for piece in pieces))
        for name, t in first.tensors.items()
    }
    spans: list[Span] = []
    for span in (span for piece in pieces for span in piece.spans or ()):
        if spans and msgspec.structs.replace(spans[-1], start=span.start, end=span.end) == span:
            span = msgspec.structs.replace(span, start=spans.pop().start)
        spans.append(span)
    return Piece(first.index, first.start, last.end, arrays, spans or None, last.ending, tensors)
