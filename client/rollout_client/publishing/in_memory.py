"""Writes out a checkpoint whose tensors are in a trainer's memory, one block at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from rollout_client.publishing import sharding
from rollout_client.publishing.dtypes import Cast
from rollout_client.publishing.source import ByteStream, Source
from rollout_client.publishing.spans import find_shards
from rollout_client.publishing.tensors import FileLayout, Named, State

_BLOCK = re.compile(r".*?\.\d+\.")


def from_memory(
    small_files: dict[str, bytes],  # the config and the tokenizer
    tensor_file: str,
    state: State,
    cast: Cast,
    as_saved: Callable[[State], State] = dict,  # renames and splits the tensors of one block
    base: str | None = None,
) -> Source:
    """With a sharded model, every rank must read the source's tensors to their end."""

    def named(blocks: Iterable[State]) -> Named:
        return (item for block in blocks for item in as_saved(block).items())

    files = {name: ByteStream.of_bytes(content) for name, content in small_files.items()}
    layout = FileLayout(named(_blocks(sharding.outlines(state))), cast)
    files[tensor_file] = layout.stream(named(whole_blocks(state)))
    source = Source(files, base)
    if any(map(sharding.is_sharded, state.values())):
        source.shards = partial(find_shards, tensor_file, layout, _blocks(state), as_saved)
    return source


def whole_blocks(state: State) -> Iterator[State]:
    """One block at a time is gathered. With a sharded model, every rank must read to the end."""
    return map(sharding.gathered, _blocks(state))


def _blocks(state: State) -> Iterable[State]:
    blocks: dict[str, State] = defaultdict(dict)
    for name, tensor in state.items():
        blocks[match[0] if (match := _BLOCK.match(name)) else name][name] = tensor
    return blocks.values()
