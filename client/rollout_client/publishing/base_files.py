"""The files of an adapter's base as a local folder, wherever and however the base is stored."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rollout_spool.checkpoints import delta, hashing
from rollout_spool.checkpoints.manifest import DELTA_FILE, Manifest, read_manifest, sibling
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import WeightsError, describe


class NotFetchedError(WeightsError):
    """The base is on the Hub, and neither the Hub nor this host's cache has given it."""


@contextmanager
def folder_of(base: Weights, *, with_tensors: bool) -> Iterator[str]:
    if base.on_hub:
        yield _from_hub(base.location, with_tensors)
    elif (manifest := read_manifest(base.location)) and manifest.delta:
        names = [n for n in manifest.files if with_tensors or not n.endswith(".safetensors")]
        with tempfile.TemporaryDirectory(prefix="rollout-base-") as folder:
            _rebuild(base.location, manifest, [name for name in names if "/" not in name], folder)
            yield folder
    else:
        yield base.location


def _from_hub(hub_id: str, with_tensors: bool) -> str:
    """A trainer that loaded the model from the Hub has these files already."""
    from huggingface_hub import snapshot_download

    repo, _, revision = hub_id.partition("@")
    wanted = ["config.json", *["model*.safetensors", "model.safetensors.index.json"] * with_tensors]
    try:
        return str(snapshot_download(repo, revision=revision or None, allow_patterns=wanted))
    except Exception as error:
        raise NotFetchedError(f"fetching {hub_id} failed: {describe(error)}") from error


def _rebuild(location: str, manifest: Manifest, names: list[str], folder: str) -> None:
    deltas = []
    while step := manifest.delta:
        deltas.append(os.path.join(location, DELTA_FILE))
        location = sibling(location, step.base_version)
        earlier = read_manifest(location) if step.base_version < manifest.version else None
        if earlier is None or earlier.weights_id != step.base_id:
            raise WeightsError(f"{location} is missing, and {deltas[-1]} is a delta from it")
        manifest = earlier
    for name in names:
        shutil.copyfile(os.path.join(location, name), os.path.join(folder, name))
    for path in deltas:
        with open(path, "rb") as file:
            for patch in (patch for patch in delta.read_patches(file) if patch.name in names):
                content = np.memmap(os.path.join(folder, patch.name), np.uint8, "r+")
                for block, change in patch.by_block(hashing.BLOCK_BYTES):
                    change.apply(content[block * hashing.BLOCK_BYTES :][: hashing.BLOCK_BYTES])
