"""A safetensors file as a stream. The library's own writer needs every tensor in memory at once."""

import json
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch.distributed.tensor import DTensor

from rollout_client.publishing.source import Source, Stream
from rollout_spool.checkpoints.hashing import PIECE_BYTES
from rollout_spool.errors import WeightsError

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

Named = Iterable[tuple[str, torch.Tensor]]
Cast = Callable[[str, torch.Tensor], torch.dtype]  # the dtype that a tensor is published in


def parse_dtype(dtype: object) -> torch.dtype:
    choices = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
    if dtype_name(dtype) not in choices:
        raise WeightsError(f"`dtype` is {dtype}; choose from {', '.join(choices)}")
    return choices[dtype_name(dtype)]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def compute_device(tensor: torch.Tensor) -> torch.device:
    """Where it is used. Under FSDP2 with CPU offload, that is not where its shard lies."""
    if isinstance(tensor, DTensor) and tensor.device_mesh.device_type != tensor.device.type:
        return torch.device(tensor.device_mesh.device_type)
    return tensor.device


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


def stream(outline: Named, tensors: Named, cast: Cast) -> Stream:
    """`outline` has the names, shapes and dtypes that `tensors` will bring, in the same order."""
    entries, end = {}, 0
    for name, tensor in outline:
        if tensor.dtype not in _DTYPES:
            raise WeightsError(f"{name} is {tensor.dtype}; save the model and publish the folder")
        start, end = end, end + tensor.numel() * cast(name, tensor).itemsize
        kind = _DTYPES[cast(name, tensor)]
        entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)

    def pieces() -> Iterator[memoryview]:
        yield memoryview(struct.pack("<Q", len(header)) + header)
        for planned, (name, tensor) in zip(entries.items(), tensors, strict=True):
            if (name, list(tensor.shape)) != (planned[0], planned[1]["shape"]):
                raise WeightsError(f"{name} is not the tensor that was planned, {planned[0]}")
            flat, dtype = tensor.detach().reshape(-1), cast(name, tensor)
            for part in flat.split(PIECE_BYTES // dtype.itemsize) if len(flat) else ():
                yield part.to(dtype).cpu().contiguous().view(torch.uint8).numpy().data

    return Stream(8 + len(header) + end, pieces())


def read_file(path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors are mapped, so the disk is read only as far as their values are used."""
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            yield key, file.get_tensor(key)


def cast_folder(source: Source, folder: str, dtype: torch.dtype) -> None:
    """Make a source that was read from `folder` deliver its tensors in `dtype`."""

    def read(name: str) -> Iterator[tuple[str, torch.Tensor]]:
        return read_file(f"{folder}/{name}")

    model_class = None
    if "config.json" in source.files:
        with open(f"{folder}/config.json", "rb") as file:
            config = json.load(file)
        if config.get("quantization_config"):
            raise WeightsError(f"{folder} is quantized, so it cannot be cast")
        config.pop("torch_dtype", None)
        text = json.dumps(config | {"dtype": dtype_name(dtype)}, indent=2)
        source.files["config.json"] = Stream.of_bytes(text.encode())
        model_class = getattr(transformers, (config.get("architectures") or [""])[0], None)
    shards = [name for name in source.files if name.endswith(".safetensors")]
    cast = cast_rule(dtype, chain.from_iterable(map(read, shards)), model_class)
    for name in shards:
        source.files[name] = stream(read(name), read(name), cast)
