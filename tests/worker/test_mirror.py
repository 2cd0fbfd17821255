"""What a mirror reads and writes for a delta, as the kernel counts it, and that it stays exact."""

import json
import os
import random
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rollout_client import RolloutClient, WeightsError
from rollout_spool.checkpoints.hashing import BLOCK_BYTES
from rollout_spool.checkpoints.manifest import MANIFEST_FILE, read_manifest
from rollout_spool.launch.environment import SCRATCH_VARIABLE
from rollout_worker.runner.checkpoints import mirror
from tests import scripted
from tests.publishing import flip_a_byte

SIZE = 40 * BLOCK_BYTES + 1234
SLACK = BLOCK_BYTES // 4  # manifests, deltas and the like
EVERYWHERE = range(0, SIZE, 5000)


class Trainer:
    def __init__(self, folder, run):
        self.client, self.run = RolloutClient(folder / "spool"), run
        self.folder = scripted.save(folder / run, 1)
        self.content = bytearray(random.Random(run).randbytes(SIZE))

    def publish(self, places=()):
        for place in places:
            self.content[place] = (self.content[place] + 1) % 256
        (self.folder / "model.safetensors").write_bytes(self.content)
        version = self.client.publish(self.folder, run=self.run, delta=True, keep=None)
        version.content = bytes(self.content)
        return version


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv(SCRATCH_VARIABLE, str(folder))
    return folder


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path, "policy")


@pytest.fixture
def mirrors(scratch):
    return mirror.Mirrors(2)


@contextmanager
def counted():
    before, cost = psutil.Process().io_counters(), SimpleNamespace()
    yield cost
    after = psutil.Process().io_counters()
    cost.read = after.read_chars - before.read_chars
    cost.written = after.write_chars - before.write_chars


def bring(mirrors, version, read, written):
    """Asserts the cost in bytes, and that the copy is exact. Returns the copy's path."""
    manifest = read_manifest(version.path)
    with counted() as cost:
        path = Path(mirrors.bring_to(version.path, manifest), "model.safetensors")
    assert path.read_bytes() == version.content
    assert read <= cost.read < read + SLACK
    assert written <= cost.written < written + SLACK
    return path


def as_the_first_release_wrote_it(version):
    manifest = json.loads((path := Path(version, MANIFEST_FILE)).read_text())
    del manifest["delta"]["blocks"]
    path.write_text(json.dumps(manifest))
    return version


def test_a_delta_costs_one_pass_over_the_blocks_that_it_changes(trainer, mirrors):
    bring(mirrors, trainer.publish(), read=SIZE, written=SIZE)
    few = trainer.publish([0, 7, 9 * BLOCK_BYTES - 1, 9 * BLOCK_BYTES, SIZE - 1])
    bring(mirrors, few, read=3 * BLOCK_BYTES + 1234, written=3 * BLOCK_BYTES + 1234)
    bring(mirrors, few, read=0, written=0)
    bring(mirrors, trainer.publish([*EVERYWHERE, -1]), read=SIZE, written=SIZE)


def test_skipping_versions_or_going_back_is_still_one_pass(trainer, mirrors):
    versions = [trainer.publish([*EVERYWHERE[step::4], -1]) for step in range(4)]
    for index in 0, 3, 1, 0:
        bring(mirrors, versions[index], read=SIZE, written=SIZE)


def test_deltas_too_large_to_hold_together_take_a_pass_each(trainer, mirrors, monkeypatch):
    monkeypatch.setattr(mirror, "_DELTA_BYTES_IN_A_PASS", 1)
    bring(mirrors, trainer.publish(), read=SIZE, written=SIZE)
    last = [trainer.publish([step]) for step in range(3)][-1]
    bring(mirrors, last, read=3 * BLOCK_BYTES, written=3 * BLOCK_BYTES)


def test_a_delta_with_no_block_hashes_is_checked_by_reading_its_files_once(trainer, mirrors):
    bring(mirrors, trainer.publish(), read=SIZE, written=SIZE)
    bring(mirrors, trainer.publish([1]), read=BLOCK_BYTES, written=BLOCK_BYTES)
    old, new = trainer.publish([2]), trainer.publish([3])
    bring(mirrors, as_the_first_release_wrote_it(old), read=SIZE, written=BLOCK_BYTES)
    bring(mirrors, old, read=0, written=0)
    bring(mirrors, new, read=BLOCK_BYTES, written=BLOCK_BYTES)


def flip_and_put_the_time_back(path):
    info = path.stat()
    while path.stat().st_ctime_ns == info.st_ctime_ns:  # until the clock's next tick
        path.touch()
    flip_a_byte(path)
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [flip_a_byte, flip_and_put_the_time_back, Path.unlink, lambda path: os.truncate(path, 99)],
)
@pytest.mark.parametrize("moves_on", [True, False])
def test_damage_to_a_block_that_no_delta_touches_is_mended(trainer, mirrors, damage, moves_on):
    trainer.publish()
    version = trainer.publish([0])
    damage(path := bring(mirrors, version, SIZE + BLOCK_BYTES, SIZE + BLOCK_BYTES))
    version = trainer.publish([1]) if moves_on else version
    mirrors.bring_to(version.path, read_manifest(version.path))
    assert path.read_bytes() == version.content


def test_damage_that_leaves_no_trace_is_found_in_a_block_that_is_patched(
    trainer, mirrors, monkeypatch
):
    monkeypatch.setattr(mirror.MirroredFile, "_stamp", lambda _: ())  # as when a disk goes bad
    flip_a_byte(bring(mirrors, trainer.publish(), SIZE, SIZE), 500)
    cost = BLOCK_BYTES + SIZE + BLOCK_BYTES  # a patch, a new copy, and the patch again
    bring(mirrors, trainer.publish([1]), read=cost, written=cost)


def test_a_file_that_was_only_touched_is_read_again_but_not_copied(trainer, mirrors):
    bring(mirrors, trainer.publish(), SIZE, SIZE).touch()
    bring(mirrors, trainer.publish([1]), read=SIZE, written=BLOCK_BYTES)


@pytest.mark.parametrize("written_by", [lambda version: version, as_the_first_release_wrote_it])
def test_a_whole_delta_from_the_same_base_to_other_weights_is_refused(
    tmp_path, trainer, mirrors, scratch, written_by
):
    twin = Trainer(tmp_path / "elsewhere", "policy")
    twin.publish()
    bring(mirrors, trainer.publish(), SIZE, SIZE)
    version, other = written_by(trainer.publish([1])), twin.publish([5 * BLOCK_BYTES])
    shutil.copy(Path(other, "delta.bin"), version)
    manifest, theirs = (json.loads(Path(v, MANIFEST_FILE).read_text()) for v in (version, other))
    manifest["delta"]["file"] = theirs["delta"]["file"]
    Path(version, MANIFEST_FILE).write_text(json.dumps(manifest))
    with pytest.raises(WeightsError, match=r"delta\.bin does not give the model\.safetensors"):
        mirrors.bring_to(version.path, read_manifest(version.path))
    assert not list(scratch.iterdir())


def test_two_runs_take_turns_without_a_copy_and_a_third_replaces_the_longest_unused(
    tmp_path, mirrors, scratch
):
    a, b, c = (Trainer(tmp_path, run) for run in "abc")
    for run in a, b:
        bring(mirrors, run.publish(), SIZE, SIZE)
    for run in a, b, a:
        bring(mirrors, run.publish([1]), BLOCK_BYTES, BLOCK_BYTES)
    bring(mirrors, c.publish(), SIZE, SIZE)
    assert len(list(scratch.iterdir())) == 2
    bring(mirrors, a.publish([1]), BLOCK_BYTES, BLOCK_BYTES)
    bring(mirrors, b.publish([1]), SIZE + BLOCK_BYTES, SIZE + BLOCK_BYTES)


def test_a_disk_with_room_for_one_copy_serves_both_runs(tmp_path, mirrors, scratch, monkeypatch):
    def usage(_):
        used = sum(path.stat().st_size for path in scratch.glob("*/*"))
        return SimpleNamespace(free=1.5 * SIZE - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for run in "ab":
        bring(mirrors, Trainer(tmp_path, run).publish(), SIZE, SIZE)
    assert len(list(scratch.iterdir())) == 1
