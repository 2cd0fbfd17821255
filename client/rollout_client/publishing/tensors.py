"""A safetensors file as a stream. The library's own writer needs every tensor in memory at once."""

import difflib
import json
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open

from rollout_client.publishing.source import Piece, Source, Stream
from rollout_spool.checkpoints.hashing import PIECE_BYTES
from rollout_spool.checkpoints.tensor_names import some_tensors
from rollout_spool.errors import WeightsError

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

State = dict[str, torch.Tensor]
Named = Iterable[tuple[str, torch.Tensor]]
Cast = Callable[[str, torch.Tensor], torch.dtype]  # the dtype that a tensor is published in


def parse_dtype(dtype: object) -> torch.dtype:
    choices = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
    if dtype_name(dtype) not in choices:
        raise WeightsError(f"`dtype` is {dtype}; choose from {', '.join(choices)}")
    return choices[dtype_name(dtype)]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def main_dtype(tensors: Named) -> torch.dtype:
    """The dtype of most matrices. A float32 head or router doesn't make a model float32."""
    counts = Counter(t.dtype for _, t in tensors if t.is_floating_point() and t.ndim > 1)
    return max(counts, key=lambda dtype: (counts[dtype], -dtype.itemsize), default=torch.float32)


def cast_rule(dtype: torch.dtype | None, tensors: Named, model: Any) -> Cast:
    """Casts to `dtype`, except for what the model, or its class, keeps in float32.

    That is what transformers keeps so when it loads the model in `dtype`, such as a router's
    biases, and whatever is float32 in a model that is otherwise in half precision.
    """
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    in_half_precision = main_dtype(tensors).itemsize == 2

    def cast(name: str, tensor: torch.Tensor) -> torch.dtype:
        kept = tensor.dtype == torch.float32 and (
            in_half_precision or any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)
        )
        return dtype if dtype and tensor.is_floating_point() and not kept else tensor.dtype

    return cast


class Entry(NamedTuple):
    offset: int  # in the file
    size: int
    shape: list[int]
    dtype: torch.dtype


class FileLayout:
    """Where each tensor lies in a file. `outline` has their names, shapes and dtypes."""

    def __init__(self, outline: Named, cast: Cast) -> None:
        entries, described, end = {}, {}, 0
        for name, tensor in outline:
            if tensor.dtype not in _DTYPES:
                message = f"{name} is {tensor.dtype}; save the model and publish the folder"
                raise WeightsError(message)
            dtype, shape = cast(name, tensor), list(tensor.shape)
            start, end = end, end + tensor.numel() * dtype.itemsize
            entries[name] = Entry(start, end - start, shape, dtype)
            described[name] = {
                "dtype": _DTYPES[dtype],
                "shape": shape,
                "data_offsets": [start, end],
            }
        header = json.dumps({"__metadata__": {"format": "pt"}, **described}).encode()
        header += b" " * (-len(header) % 8)
        self._header = struct.pack("<Q", len(header)) + header
        start = len(self._header)
        self.entries = {name: e._replace(offset=start + e.offset) for name, e in entries.items()}
        self.size = start + end

    def stream(
        self,
        tensors: Named,
        *,
        without: Collection[str] = (),
        copy: bool = False,
        of: str = "the model",
    ) -> Stream:
        """Each tensor must come once. With `copy`, its memory may be reused for the next."""

        def pieces() -> Iterator[Piece]:
            yield 0, memoryview(self._header)
            due = self.entries.keys() - without
            for name, tensor in tensors:
                if name not in self.entries:
                    close = difflib.get_close_matches(name, due, 1, cutoff=0.5)
                    hint = f"; did you mean {close[0]}?" if close else ""
                    raise WeightsError(f"{of} has no tensor {name}{hint}")
                if name not in due:
                    raise WeightsError(f"{name} was given twice")
                if (shape := list(tensor.shape)) != (entry := self.entries[name]).shape:
                    raise WeightsError(f"{name} has the shape {shape}, and in {of}, {entry.shape}")
                due.remove(name)
                for offset, piece in pieces_of(tensor, entry.dtype, copy=copy):
                    yield entry.offset + offset, piece
            if due:
                raise WeightsError(f"{of} also has {some_tensors(due)}, which did not come")

        return Stream(self.size, pieces())


def pieces_of(tensor: torch.Tensor, dtype: torch.dtype, *, copy: bool = False) -> Iterator[Piece]:
    flat, count = tensor.detach().reshape(-1), PIECE_BYTES // dtype.itemsize
    for start in range(0, len(flat), count):
        part = flat[start : start + count].to(dtype).to("cpu", copy=copy).contiguous()
        yield start * dtype.itemsize, part.view(torch.uint8).numpy().data


def read_file(path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors are mapped, so the disk is read only as far as their values are used."""
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            yield key, file.get_tensor(key)


def cast_folder(source: Source, folder: str, dtype: torch.dtype) -> None:
    """Make a source that was read from `folder` deliver its tensors in `dtype`."""

    def read(name: str) -> Iterator[tuple[str, torch.Tensor]]:
        return read_file(f"{folder}/{name}")

    config = Path(folder, "config.json").read_bytes() if "config.json" in source.files else None
    model_class = cast_config(source, config, dtype, folder)
    shards = [name for name in source.files if name.endswith(".safetensors")]
    cast = cast_rule(dtype, chain.from_iterable(map(read, shards)), model_class)
    for name in shards:
        source.files[name] = FileLayout(read(name), cast).stream(read(name))


def cast_config(source: Source, saved: bytes | None, dtype: torch.dtype, folder: str) -> Any:
    """Give the source a config that names `dtype`. Returns the model's class, if it is known."""
    if saved is None:  # as for an adapter
        return None
    config = json.loads(saved)
    if config.get("quantization_config"):
        raise WeightsError(f"{folder} is quantized, so it cannot be cast")
    config.pop("torch_dtype", None)
    text = json.dumps(config | {"dtype": dtype_name(dtype)}, indent=2)
    source.files["config.json"] = Stream.of_bytes(text.encode())
    return getattr(transformers, (config.get("architectures") or [""])[0], None)
