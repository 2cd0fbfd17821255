"""What has been saved of a request that has not ended, in the shape of its result."""

import os
from typing import Any

import msgspec

from rollout_spool.fs.files import ignoring_gone
from rollout_spool.fs.layout import Spool
from rollout_spool.queue import claims, progress
from rollout_spool.records import array_record, request
from rollout_spool.records.result import Extras, Result, result_columns
from rollout_spool.records.samples import Piece, joined

_ENDING = ("finish_reasons", "stop_reasons", "texts", "routed_experts")


def partial(spool: Spool, request_id: str) -> Result | None:
    """None if the request has ended, or is unknown.

    A sample that is unfinished has None as its finish reason and its text.
    """
    while (file := claims.find(spool, request_id)) and claims.is_open(spool, file):
        with ignoring_gone(), file.folder.reader(file.name) as stream:  # else it has just moved
            data = stream.read(request.MAX_BYTES + 1)
            key = progress.request_key(request.digest(data), os.fstat(stream.fileno()).st_mtime_ns)
            saved = progress.read(spool, request_id, key)
            return _as_result(request_id, request.parse(data), saved)
    return None


def _as_result(request_id: str, asked: request.Request, saved: progress.Saved) -> Result:
    pieces = saved.samples.finished | {i: joined(p) for i, p in saved.samples.unfinished.items()}
    size = asked.n_samples_per_prompt

    samples = [_cells(asked, pieces.get(index)) for index in range(asked.sequences)]
    columns: dict[str, Any] = {"texts": None}
    for name in result_columns(asked):
        cells = [sample.get(name, None if name in _ENDING else []) for sample in samples]
        columns[name] = [cells[first : first + size] for first in range(0, len(cells), size)]
    images = list(map(asked.image_sources, range(len(asked.prompts))))
    return Result(
        request_id=request_id,
        weights_dir=asked.weights_dir,
        weights_id=saved.origin.weights_id if saved.origin else None,
        seed=saved.origin.seed if saved.origin else asked.seed,
        logprob_convention=saved.origin.logprob_convention if saved.origin else None,
        n_samples_per_prompt=size,
        metadata=asked.metadata,
        keep_kv=asked.keep_kv,
        extras=Extras(
            prompt_token_ids=saved.prompt_token_ids or [[] for _ in asked.prompts],
            prompt_images=images if any(images) else [],
        ),
        **columns,
    )


def _cells(asked: request.Request, piece: Piece | None) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    if piece:
        encoded = piece.arrays | (piece.ending or {})
        cells = {name: msgspec.json.decode(value) for name, value in encoded.items()}
        cells["weight_spans"] = piece.spans or []
    if "top_logprobs" in cells:
        cells["top_logprobs"] = [list(map(tuple, top)) for top in cells["top_logprobs"]]
    if array_record.is_wanted(asked):
        from rollout_client.core import arrays  # numpy is slow to import

        tensors = piece.tensors if piece else array_record.pack_tokens(asked, [], [], [], [])
        cells |= arrays.cells({name: arrays.view(t) for name, t in tensors.items()}, asked.arrays)
    return cells
