"""Turns a published checkpoint into files whose every byte is checked against its manifest."""

import io
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from rollout_spool import delta, hashing, weights
from rollout_spool.errors import WeightsError
from rollout_spool.files import is_gone
from rollout_spool.launch.environment import scratch_folder
from rollout_spool.manifest import DELTA_FILE, FileEntry, Manifest, read_manifest, sibling


@dataclass(frozen=True)
class _Link:
    folder: str
    manifest: Manifest


def verify_in_place(folder: str, manifest: Manifest) -> None:
    for name, entry in manifest.files.items():
        _check(os.path.join(folder, name), entry)
    if extra := set(weights.model_files(folder)) - manifest.files.keys():
        raise WeightsError(f"{folder}/{min(extra)} is not in the checkpoint's manifest")


class Mirror:
    """One whole checkpoint in the engine's temporary folder, moved along a chain of deltas."""

    def __init__(self) -> None:
        self._folder = scratch_folder("mirror-")
        self._chain: list[_Link] = []  # from a full checkpoint to what the folder holds

    def bring_to(self, location: str, manifest: Manifest) -> str:
        held, self._chain = self._chain, []  # until it is checked, it holds nothing
        if held:
            # Our copy may be what is damaged, or a delta to undo may have been pruned.
            with suppress(WeightsError, OSError):
                return self._build(location, manifest, held)
        try:
            return self._build(location, manifest, [])
        except OSError:
            shutil.rmtree(self._folder, ignore_errors=True)  # leave no disk full
            raise

    def _build(self, location: str, manifest: Manifest, held: list[_Link]) -> str:
        chain = _chain_to(_Link(os.path.realpath(location), manifest), held)
        shared = sum(a == b for a, b in zip(held, chain, strict=False))
        for link in reversed(held[shared:] if shared else []):
            self._apply(link)  # a second time, which undoes it
        if not shared:
            self._copy(chain[0])
        for link in chain[max(shared, 1) :]:
            self._apply(link)
        for name, entry in manifest.files.items() if shared or manifest.delta else ():
            if hashing.digest(hashing.pieces_of(os.path.join(self._folder, name))) != entry:
                raise WeightsError(
                    f"{location}/{DELTA_FILE} does not give the {name} that it names"
                )
        self._chain = chain
        return self._folder

    def _copy(self, full: _Link) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.mkdir(self._folder)
        for name, entry in full.manifest.files.items():
            os.makedirs(os.path.dirname(path := os.path.join(self._folder, name)), exist_ok=True)
            with open(path, "wb") as copy:
                _check(os.path.join(full.folder, name), entry, copy)

    def _apply(self, link: _Link) -> None:
        assert link.manifest.delta
        path, content = os.path.join(link.folder, DELTA_FILE), io.BytesIO()
        _check(path, link.manifest.delta.file, content)
        content.seek(0)
        for patch in delta.read_patches(content):
            if patch.name not in link.manifest.files:
                raise WeightsError(f"{path} changes {patch.name!r}, which is not in its manifest")
            with open(os.path.join(self._folder, patch.name), "r+b") as file:
                patch.apply(file)


def _chain_to(target: _Link, held: list[_Link]) -> list[_Link]:
    """From a full checkpoint to `target`. The part that is `held` is not read again."""
    tail = [target]
    while step := tail[0].manifest.delta:
        folder = sibling(target.folder, step.base_version)
        for index, link in enumerate(held):
            if (link.folder, link.manifest.weights_id) == (folder, step.base_id):
                return held[: index + 1] + tail
        base = read_manifest(folder) if step.base_version < tail[0].manifest.version else None
        if base is None:
            raise WeightsError(f"{folder} is missing, and {tail[0].folder} is a delta from it")
        if (base.weights_id, base.version) != (step.base_id, step.base_version):
            raise WeightsError(f"{folder} is not the base that {tail[0].folder} is a delta from")
        tail.insert(0, _Link(folder, base))
    return tail


def _check(path: str, entry: FileEntry, copy_to: BinaryIO | None = None) -> None:
    try:
        found = hashing.digest(hashing.pieces_of(path), copy_to)
    except OSError as error:
        if not is_gone(error):
            raise
        raise WeightsError(f"{path} is missing") from error
    if found != entry:
        raise WeightsError(f"{path} is damaged: it does not match the hash in its manifest")
