"""Writes a version of a run, so that it appears whole or not at all."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from rollout_client.publishing.ownership import this_process
from rollout_client.publishing.source import Stream
from rollout_spool.checkpoints import hashing
from rollout_spool.checkpoints.history import Point, extended
from rollout_spool.checkpoints.manifest import (
    DELTA_FILE,
    MANIFEST_FILE,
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


@dataclass(frozen=True)
class NewVersion:
    files: dict[str, Stream]
    base: Base | None
    witness: Witness | None
    deltas_follow: bool
    step: int | None = None
    change: tuple[Manifest, list[bytes]] | None = None  # store these patches to that version alone


def write_version(
    run: Folder, new: NewVersion, before_commit: Callable[[Manifest | None], None]
) -> Manifest:
    """`before_commit` gets the version that this one is about to follow, and may raise."""
    run.make()
    partial = run / f"partial.{nonce()}"
    partial.make()
    try:
        delta = None
        if new.change:
            previous, patches = new.change
            files, blocks = {}, {}
            for name, stream in new.files.items():
                files[name], blocks[name] = _hashes(stream)
            stored = _write(partial, DELTA_FILE, Stream(0, map(memoryview, patches)))
            delta = Delta(previous.version, previous.weights_id, stored, blocks)
        else:
            files = {name: _write(partial, name, stream) for name, stream in new.files.items()}
        weights_id = content_id(files, new.base)
        while True:
            # The number is chosen first. If another trainer gets in between, the commit fails.
            version = max(versions_in(run.names()), default=0) + 1
            before_commit(head := _head(run, needed=new.step is not None))
            point = None if new.step is None else Point(new.step, weights_id, version)
            manifest = Manifest(
                version=version,
                weights_id=weights_id,
                history=extended(head.history if head else None, point) if point else None,
                publisher=this_process(),
                files=files,
                delta=delta,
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


def _hashes(stream: Stream) -> tuple[FileEntry, str]:
    block_hashes: list[bytes] = []
    entry = hashing.digest(hashing.noting_blocks(stream.pieces, block_hashes))
    return entry, hashing.of_blocks(block_hashes)


def _write(folder: Folder, name: str, stream: Stream) -> FileEntry:
    subfolder, _, name = name.rpartition("/")
    if subfolder:
        folder /= subfolder
        folder.make()
    with folder.writer(name) as file:
        entry = hashing.digest(stream.pieces, file)
        file.flush()
        os.fsync(file.fileno())
    if subfolder:
        folder.sync()
    return entry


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
