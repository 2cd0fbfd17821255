"""Reads the stored versions of a run, checking every byte, and finds the way between two."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rollout_spool.checkpoints import delta, hashing
from rollout_spool.checkpoints.manifest import FileEntry, Manifest, read_manifest, sibling
from rollout_spool.errors import WeightsError
from rollout_spool.fs.files import is_gone


class Link(NamedTuple):
    """A version, where it is stored."""

    folder: str
    manifest: Manifest

    def read(self, name: str) -> Iterator[memoryview]:
        """A file of a full version. Damage raises at its end."""
        return _checked(os.path.join(self.folder, name), self.manifest.files[name])

    @property
    def change_bytes(self) -> int:
        return self.manifest.change.file.size if self.manifest.change else 0

    def patches(self) -> list[delta.Patch]:
        """They lead here from the version before, and back."""
        assert self.manifest.change
        path = os.path.join(self.folder, self.manifest.change_file)
        content = b"".join(_checked(path, self.manifest.change.file))
        patches = list(delta.read_patches(io.BytesIO(content)))
        if strays := {patch.name for patch in patches} - self.manifest.files.keys():
            raise WeightsError(f"{path} changes {min(strays)!r}, which is not in its manifest")
        return patches


def from_full(target: Link) -> list[Link]:
    """The last full version, and then the deltas up to `target`."""
    chain = [target]
    while step := chain[0].manifest.delta:
        folder = sibling(target.folder, step.base_version)
        base = read_manifest(folder) if step.base_version < chain[0].manifest.version else None
        if base is None:
            raise WeightsError(f"{folder} is missing, and {chain[0].folder} is a delta from it")
        if (base.weights_id, base.version) != (step.base_id, step.base_version):
            raise WeightsError(f"{folder} is not the base that {chain[0].folder} is a delta from")
        chain.insert(0, Link(folder, base))
    return chain


def between(version: int, weights_id: str, target: Link) -> list[Link] | None:
    """The versions whose patches turn these weights of the same run into `target`.

    None if one has been pruned, or if they come to more bytes than the checkpoint has.
    """
    ends = {(version, weights_id), (target.manifest.version, target.manifest.weights_id)}
    links, budget = [], target.manifest.size
    while len({found_id for _, found_id in ends}) > 1:
        ends.remove(later := max(ends))
        folder, manifest = sibling(target.folder, later[0]), None
        with suppress(WeightsError):
            manifest = read_manifest(folder)
        if not (manifest and manifest.weights_id == later[1] and (step := manifest.change)):
            return None
        if step.base_version >= later[0] or (budget := budget - step.file.size) < 0:
            return None
        links.append(Link(folder, manifest))
        ends.add((step.base_version, step.base_id))
    return links


def rebuild(target: Link, files: Mapping[str, delta.Bytes]) -> None:
    """Fill these buffers with the files of the same names and sizes."""
    full, *deltas = from_full(target)
    for name, content in files.items():
        if full.manifest.files.get(name, FileEntry(-1, "")).size != len(content):
            raise WeightsError(f"{full.folder} lacks the {name} that {target.folder} is built on")
        offset = 0
        for piece in full.read(name):
            content[offset : (offset := offset + len(piece))] = np.frombuffer(piece, np.uint8)
    for link in deltas:
        delta.apply([patch for patch in link.patches() if patch.name in files], files)
    for name, content in files.items() if deltas else ():
        if hashing.digest([content.data]) != target.manifest.files[name]:
            raise wrong_outcome(target, name)


def wrong_outcome(target: Link, name: str) -> WeightsError:
    path = os.path.join(target.folder, target.manifest.change_file)
    return WeightsError(f"{path} does not give the {name} that it names")


def _checked(path: str, entry: FileEntry) -> Iterator[memoryview]:
    found = hashing.Digest()
    try:
        for piece in hashing.pieces_of(path):
            if found.add(piece) > entry.size:
                break
            yield piece
    except OSError as error:
        if not is_gone(error):
            raise
        raise WeightsError(f"{path} is missing") from error
    if found.entry != entry:
        raise WeightsError(f"{path} is damaged: it does not match the hash in its manifest")
