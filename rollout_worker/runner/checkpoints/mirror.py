"""Turns a published checkpoint into files whose every byte is checked against its manifest."""

import io
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from rollout_spool.checkpoints import delta, hashing, weights
from rollout_spool.checkpoints import manifest as manifests
from rollout_spool.checkpoints.manifest import DELTA_FILE, FileEntry, Manifest, read_manifest
from rollout_spool.errors import WeightsError
from rollout_spool.fs.files import is_gone
from rollout_spool.launch.environment import scratch_folder
from rollout_worker.runner.checkpoints.mirrored_file import MirroredFile

_DELTA_BYTES_IN_A_PASS = 256 * 2**20  # they are held in memory; a larger delta has a pass to itself


@dataclass(frozen=True)
class _Link:
    folder: str
    manifest: Manifest


def verify_in_place(folder: str, manifest: Manifest) -> None:
    for name, entry in manifest.files.items():
        _check(os.path.join(folder, name), entry)
    if extra := set(weights.model_files(folder)) - manifest.files.keys():
        raise WeightsError(f"{folder}/{min(extra)} is not in the checkpoint's manifest")


class Mirrors:
    """A mirror for each of the runs that were used last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._by_run: dict[str, _Mirror] = {}  # the longest unused comes first

    def bring_to(self, location: str, manifest: Manifest) -> str:
        """A folder that holds this version, until the next call."""
        mirror = self._by_run.pop(run := manifests.run_of(location), None) or _Mirror()
        needed = sum(entry.size for entry in manifest.files.values()) - mirror.bytes_held
        while self._by_run and (len(self._by_run) >= self._most or mirror.lacks_room(needed)):
            self._by_run.pop(next(iter(self._by_run))).remove()
        try:
            mirror.bring_to(location, manifest)
        except BaseException:
            mirror.remove()  # it may hold a mixture, or have filled the disk
            raise
        self._by_run[run] = mirror
        return mirror.folder


class _Mirror:
    """One whole checkpoint in the engine's temporary folder, moved along a chain of deltas."""

    def __init__(self) -> None:
        self.folder = scratch_folder("mirror-")
        self._chain: list[_Link] = []  # from a full checkpoint to what the folder holds
        self._files: dict[str, MirroredFile] = {}

    @property
    def bytes_held(self) -> int:
        return sum(e.size for e in self._chain[-1].manifest.files.values()) if self._chain else 0

    def lacks_room(self, more_bytes: int) -> bool:
        return more_bytes > shutil.disk_usage(os.path.dirname(self.folder)).free

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def bring_to(self, location: str, manifest: Manifest) -> None:
        if self._chain:
            # Our copy may be what is damaged, or a delta to undo may have been pruned.
            with suppress(WeightsError, OSError):
                return self._build(location, manifest, self._chain)
        return self._build(location, manifest, [])

    def _build(self, location: str, manifest: Manifest, held: list[_Link]) -> None:
        chain = _chain_to(_Link(os.path.realpath(location), manifest), held)
        shared = sum(a == b for a, b in zip(held, chain, strict=False))
        if not shared:
            self._copy(chain[0])
        undone = held[shared:] if shared else []  # by applying them a second time
        passes = _in_passes(undone + chain[max(shared, 1) :])
        blocks = manifest.delta.blocks if manifest.delta else {}
        for links in passes:
            patches = self._read_patches(links)
            for name, file in self._files.items():
                need_entry = links is passes[-1] and name not in blocks
                file.patch(patches.pop(name, []), need_entry=need_entry)
        for name in sorted(manifest.files.keys() | self._files.keys()):
            if not self._holds(name, manifest.files.get(name), blocks.get(name)):
                path = f"{location}/{DELTA_FILE}"
                raise WeightsError(f"{path} does not give the {name} that it names")
        self._chain = chain

    def _holds(self, name: str, entry: FileEntry | None, blocks_hash: str | None) -> bool:
        if entry is None or (file := self._files.get(name)) is None:
            return False
        return file.entry == entry if file.entry else file.blocks_hash == blocks_hash

    def _copy(self, full: _Link) -> None:
        self.remove()
        os.mkdir(self.folder)
        self._files = {}
        for name, entry in full.manifest.files.items():
            os.makedirs(os.path.dirname(path := os.path.join(self.folder, name)), exist_ok=True)
            block_hashes: list[bytes] = []
            with open(path, "wb") as copy:
                _check(os.path.join(full.folder, name), entry, copy, block_hashes)
            self._files[name] = MirroredFile(path, entry, block_hashes)

    def _read_patches(self, links: list[_Link]) -> dict[str, list[delta.Patch]]:
        patches = defaultdict(list)
        for link in links:
            assert link.manifest.delta
            path, content = os.path.join(link.folder, DELTA_FILE), io.BytesIO()
            _check(path, link.manifest.delta.file, content)
            content.seek(0)
            for patch in delta.read_patches(content):
                if patch.name not in self._files:
                    raise WeightsError(f"{path} changes {patch.name!r}, which its base lacks")
                patches[patch.name].append(patch)
        return patches


def _in_passes(links: list[_Link]) -> list[list[_Link]]:
    """Deltas in groups, each for one pass over the mirror. There is at least one group."""
    passes: list[list[_Link]] = [[]]
    size = 0
    for link in links:
        assert link.manifest.delta
        size += link.manifest.delta.file.size
        if passes[-1] and size > _DELTA_BYTES_IN_A_PASS:
            passes.append([])
            size = link.manifest.delta.file.size
        passes[-1].append(link)
    return passes


def _chain_to(target: _Link, held: list[_Link]) -> list[_Link]:
    """From a full checkpoint to `target`. The part that is `held` is not read again."""
    tail = [target]
    while step := tail[0].manifest.delta:
        folder = manifests.sibling(target.folder, step.base_version)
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


def _check(
    path: str, entry: FileEntry, copy_to: BinaryIO | None = None, hashes: list[bytes] | None = None
) -> None:
    pieces = hashing.pieces_of(path)
    if hashes is not None:  # to be filled with the hash of each block
        pieces = hashing.noting_blocks(pieces, hashes)
    try:
        found = hashing.digest(pieces, copy_to)
    except OSError as error:
        if not is_gone(error):
            raise
        raise WeightsError(f"{path} is missing") from error
    if found != entry:
        raise WeightsError(f"{path} is damaged: it does not match the hash in its manifest")
