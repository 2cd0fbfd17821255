"""Writes a version of a run, so that it appears whole or not at all."""

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from rollout_client.publishing.ownership import this_process
from rollout_client.publishing.source import ByteStream, Piece, end_to_end
from rollout_spool.checkpoints import hashing
from rollout_spool.checkpoints.history import Point, extended
from rollout_spool.checkpoints.manifest import (
    DELTA_FILE,
    MANIFEST_FILE,
    SHORTCUT_FILE,
    Base,
    Delta,
    FileEntry,
    Manifest,
    Witness,
    content_id,
    head_of,
    version_name,
    versions_in,
)
from rollout_spool.errors import WeightsError
from rollout_spool.fs.files import Folder, nonce

if TYPE_CHECKING:  # it needs numpy, which a plain folder does not
    from rollout_spool.checkpoints.delta import Patch


@dataclass(frozen=True)
class VersionChange:
    base: Manifest
    patches: "list[Patch]"
    blocks: dict[str, str]  # see `Delta.blocks`
    alone: bool  # else the files are stored too


@dataclass(frozen=True)
class NewVersion:
    files: dict[str, ByteStream]
    base: Base | None
    witness: Witness | None
    deltas_follow: bool
    step: int | None = None
    change: VersionChange | None = None


def write_version(
    run: Folder, new: NewVersion, before_commit: Callable[[Manifest | None], None]
) -> Manifest:
    """`before_commit` gets the version that this one is about to follow, and may raise."""
    run.make()
    partial = run / f"partial.{nonce()}"
    partial.make()
    try:
        delta, change = None, new.change
        alone = bool(change and change.alone)
        if alone:
            files = {n: hashing.digest(p for _, p in s.pieces) for n, s in new.files.items()}
        else:
            files = {name: _write(partial, name, s.pieces) for name, s in new.files.items()}
        if change:
            records = end_to_end(patch.encode() for patch in change.patches)
            stored = _write(partial, DELTA_FILE if alone else SHORTCUT_FILE, records)
            delta = Delta(change.base.version, change.base.weights_id, stored, change.blocks)
        weights_id = content_id(files, new.base)
        while True:
            # The number is chosen first. If another trainer gets in between, the commit fails.
            version = max(versions_in(run.names()), default=0) + 1
            before_commit(head := _head(run, needed=new.step is not None))
            history = None
            if new.step is not None:
                point = Point(new.step, weights_id, version)
                is_ours = head is not None and head.publisher == this_process()
                history = extended(head.history if head else None, point, same_trainer=is_ours)
            manifest = Manifest(
                version=version,
                weights_id=weights_id,
                history=history,
                publisher=this_process(),
                files=files,
                delta=delta if alone else None,
                shortcut=None if alone else delta,
                deltas_follow=new.deltas_follow,
                base=new.base,
                witness=new.witness,
            )
            if _commit(run, partial, manifest):
                return manifest
    finally:
        with suppress(OSError):  # then a later prune clears it
            run.remove_tree(partial.parts[-1])


def _head(run: Folder, *, needed: bool) -> Manifest | None:
    try:
        return head_of(run.path)
    except WeightsError as error:
        if needed:
            error.message += "; remove that version, and the run goes on from the one before"
            raise
        return None


def _write(folder: Folder, name: str, pieces: Iterable[Piece]) -> FileEntry:
    subfolder, _, name = name.rpartition("/")
    if subfolder:
        folder /= subfolder
        folder.make()
    digest, end, in_order = hashing.Digest(), 0, True
    with folder.writer(name) as file:
        for offset, piece in pieces:
            if offset != end:
                in_order = False
                file.seek(offset)
            end = offset + file.write(piece)
            if in_order:
                digest.add(piece)
        file.flush()
        os.fsync(file.fileno())
    if subfolder:
        folder.sync()
    if in_order:
        return digest.entry
    return hashing.digest(hashing.pieces_of(os.path.join(folder.path, name)))


def _commit(run: Folder, partial: Folder, manifest: Manifest) -> bool:
    """False means that another publisher took this version number first."""
    partial.remove(MANIFEST_FILE)
    partial.write(MANIFEST_FILE, msgspec.json.encode(manifest))
    partial.sync()
    try:
        if not run.move(partial.parts[-1], run, version_name(manifest.version)):
            raise FileNotFoundError(f"{partial.path} was removed while it was being written")
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    run.sync()
    return True
