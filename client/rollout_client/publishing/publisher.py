"""One call from a trainer's model to a version in the spool."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from rollout_client.publishing.ownership import check_still_ours
from rollout_client.publishing.ranks import Ranks
from rollout_client.publishing.source import Source, from_folder
from rollout_client.publishing.writer import NewVersion, write_version
from rollout_spool.checkpoints import weights
from rollout_spool.checkpoints.manifest import Base, Manifest, read_manifest, version_name
from rollout_spool.errors import SetupError, WeightsError
from rollout_spool.fs.files import Folder
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.records.request import check_id
from rollout_spool.upkeep import retention

if TYPE_CHECKING:  # these need numpy or torch, so they are imported on first use
    from rollout_client.publishing.base_check import BaseCheck
    from rollout_client.publishing.differ import Differ, Report
    from rollout_client.publishing.live import LiveModel

log = logging.getLogger(__name__)

_DELETE_WAIT_S = 2.0
_MISMATCHES = "quantization", "weights", "config", "rotary"


class PublishOptions(TypedDict, total=False):
    run: str
    step: int | None
    dtype: Any
    delta: bool
    full_every: int
    keep: int | None
    witness: bool
    like: str | os.PathLike[str] | None
    base: str | os.PathLike[str] | None
    allow_mismatch: str | Collection[str]


class Published(os.PathLike[str]):
    """A version in the spool. Pass it as `weights_dir`."""

    def __init__(self, path: str, manifest: Manifest) -> None:
        self.path = path
        self.version = manifest.version
        self.step = manifest.step
        self.weights_id = manifest.weights_id
        self.kind = manifest.kind
        change_bytes = manifest.change.file.size if manifest.change else 0
        self.bytes_written = change_bytes + (0 if manifest.delta else manifest.size)

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"<Published {self.kind} {self.path}, {self.bytes_written:,} bytes>"


@dataclass
class Publishing:
    """How a call of `publish` stands. Reading it takes no lock, which Ctrl-C could leave held."""

    step: int | None
    ended: bool = False
    error: BaseException | None = None
    publisher: str | None = None  # the process that wrote the version, which may be another rank


@dataclass
class _Run:
    """What this client remembers of a run. The lock is held until a version is on disk."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    differ: "Differ | None" = None
    newest: Manifest | None = None  # that this client wrote
    latest: Publishing | None = None
    base_check: "BaseCheck | None" = None


def _delete_in_background(folders: list[Folder]) -> None:
    """On NFS 4, deleting a file blocks for 100 s once a host that read it has crashed."""
    thread = threading.Thread(target=retention.delete, args=(folders,), name="rollout-prune")
    thread.start()
    thread.join(_DELETE_WAIT_S)


class Publisher:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._runs: dict[str, _Run] = defaultdict(_Run)

    def publish(
        self,
        model: Any,
        tokenizer: Any,
        *,
        background: bool,
        run: str = "policy",
        step: int | None = None,
        dtype: Any = None,
        delta: bool = False,
        full_every: int = 50,
        keep: int | None = 3,
        witness: bool = True,
        like: str | os.PathLike[str] | None = None,
        base: str | os.PathLike[str] | None = None,
        allow_mismatch: str | Collection[str] = (),
    ) -> "Future[Published]":
        if full_every < 1 or (keep is not None and keep < 1):
            raise SetupError("`full_every` and `keep` must be at least 1")
        if step is not None and not (hasattr(step, "__index__") and 0 <= step < 2**53):
            raise SetupError(f"`step` must be a whole number from 0 on, not {step!r}")
        step = None if step is None else int(step)
        allowed = {allow_mismatch} if isinstance(allow_mismatch, str) else allow_mismatch
        if not isinstance(allowed, Collection) or not all(name in _MISMATCHES for name in allowed):
            raise SetupError(f"`allow_mismatch` takes {_MISMATCHES}, not {allow_mismatch!r}")
        state, outcome = self._runs[check_id(run)], Future[Published]()
        live, ranks = None, Ranks()
        if like is not None:
            source = self._from_pairs(model, tokenizer, like, dtype, allowed)
        elif isinstance(model, str | os.PathLike):
            source = self._from_folder(model, tokenizer, dtype)
        else:
            source, live, ranks = self._from_model(run, model, tokenizer, dtype, witness, allowed)
        if source.base is None and base is not None:
            raise WeightsError("`base` is for adapters, and this is a whole model")
        if source.base is not None and live:
            base = self._check_base(run, live, tokenizer, source, base, allowed)
        delta = delta and source.base is None  # an adapter is small, and changes densely
        new: Future[NewVersion] = Future()
        state.lock.acquire()
        try:
            try:
                drafted = self._new_version(run, source, ranks, base, delta, background)
                new.set_result(replace(drafted, step=step))
            except Exception as error:
                if like or not ranks.writes or (delta and ranks.count > 1):
                    raise
                new.set_exception(error)  # every rank gets it, as the outcome
            if ranks.count > 1 and (background or delta or not ranks.writes):
                source.exhaust()
        except BaseException:
            state.lock.release()
            raise

        def write(reports: "list[Report]") -> Manifest:
            try:
                drafted = new.result()
                change = state.differ.change(reports, full_every) if state.differ else None
                return self._write(run, state, replace(drafted, change=change), source, keep)
            finally:
                if ranks.count > 1:
                    source.exhaust()

        def finish() -> None:
            try:
                reports = ranks.collect(state.differ.report()) if state.differ else []
                with spool_errors(self._spool):
                    manifest = ranks.share(partial(write, reports))
                folder = self._spool.checkpoints / run / version_name(manifest.version)
                call.publisher = manifest.publisher
                outcome.set_result(Published(folder.path, manifest))
            except BaseException as error:
                if background:  # the caller may never look
                    log.error("publishing to the run %s failed: %s", run, error)
                call.error = error
                outcome.set_exception(error)
            finally:
                call.ended = True
                state.lock.release()

        call = state.latest = Publishing(step)
        if background:
            threading.Thread(target=finish, name="rollout-publish").start()
        else:
            finish()
        return outcome

    def latest(self, run: str) -> Publishing | None:
        """This client's last call for a run, which may be under way."""
        return self._runs[run].latest

    def _from_pairs(
        self, pairs: Any, tokenizer: Any, like: Any, dtype: Any, allowed: Collection[str]
    ) -> Source:
        from rollout_client.publishing import dtypes, named

        if tokenizer is not None:
            raise WeightsError("with `like`, the tokenizer is that folder's")
        folder = os.path.abspath(os.path.expanduser(like))
        cast_to = None if dtype is None else dtypes.parse_dtype(dtype)
        return named.from_named(
            pairs, folder, self._spool.root, cast_to, check_order="weights" not in allowed
        )

    def _from_folder(self, folder: str | os.PathLike[str], tokenizer: Any, dtype: Any) -> Source:
        if tokenizer is not None:
            raise WeightsError("a folder is published as it is: save the tokenizer into it")
        source = from_folder(folder := os.path.abspath(folder), self._spool.root)
        if dtype is not None:
            from rollout_client.publishing import dtypes, saved

            saved.cast_folder(source, folder, dtypes.parse_dtype(dtype))
        return source

    def _from_model(
        self,
        run: str,
        model: Any,
        tokenizer: Any,
        dtype: Any,
        witness: bool,
        allowed: Collection[str],
    ) -> "tuple[Source, LiveModel, Ranks]":
        from rollout_client.publishing import adapter_switches, dtypes, live, rotary, sharding
        from rollout_client.publishing.witness import record_witness

        model, cast_to = live.unwrap(model), None if dtype is None else dtypes.parse_dtype(dtype)
        live.require_publishable(model, tokenizer)
        adapter_switches.check_adapter(model)
        if "rotary" not in allowed:
            rotary.check_rotary(model)
        run_folder = (self._spool.checkpoints / run).path
        recorded = record_witness(model, tokenizer, cast_to, run_folder) if witness else None
        read = live.LiveModel.read(model)  # after the witness, whose forward pass gathers shards
        source = replace(read.checkpoint(tokenizer, cast_to), witness=recorded)
        return source, read, sharding.AllRanks(f"run {run}") if read.is_sharded else Ranks()

    def _check_base(
        self,
        run: str,
        model: "LiveModel",
        tokenizer: Any,
        source: Source,
        given: str | os.PathLike[str] | None,
        allowed: Collection[str],
    ) -> str | os.PathLike[str] | None:
        """Returns the base of a live adapter, and adds to the witness how the trainer's differs."""
        from rollout_client.publishing import live
        from rollout_client.publishing.base_check import BaseCheck

        if not live.has_plain_adapter(model.module):
            return given  # a worker will refuse it, and name the option
        state = self._runs[run]
        state.base_check = state.base_check or BaseCheck(partial(self._publish_base, run))
        find = partial(self._find_base, source, given)
        checked = state.base_check.check(
            model, tokenizer, find, allowed, may_replace_base=given is None
        )
        if witness := source.witness:
            dtypes = witness.dtypes + ([checked.quantization] if checked.quantization else [])
            source.witness = msgspec.structs.replace(witness, dtypes=dtypes, config=checked.config)
        return checked.base or given

    def _publish_base(self, run: str, source: Source) -> str:
        state = self._runs[run := check_id(f"{run}.quantized-base")]
        new = NewVersion(source.files, base=None, witness=None, deltas_follow=False)
        with state.lock, spool_errors(self._spool):
            manifest = self._write(run, state, new, source, keep=1)
        return (self._spool.checkpoints / run / version_name(manifest.version)).path

    def _new_version(
        self,
        run: str,
        source: Source,
        ranks: Ranks,
        base: str | os.PathLike[str] | None,
        delta: bool,
        background: bool,
    ) -> NewVersion:
        """In the background or with deltas, this is the part that reads the weights."""
        state, files = self._runs[run], source.files
        state.differ = state.differ if delta else None
        trained_on = None
        if ranks.writes and source.base is not None:
            found = self._find_base(source, base)
            trained_on = Base(weights.portable(found.location, self._spool), found.weights_id)
        if delta:
            from rollout_client.publishing.differ import Differ

            state.differ = state.differ or Differ(self._spool.checkpoints / run)
            files = state.differ.read(source, ranks)
        elif background and ranks.writes:
            from rollout_client.publishing.weights_copy import WeightsCopy, whole

            (copy := WeightsCopy()).take(whole(files), compare=False)
            files = copy.streams()
        if delta or background:
            source.check_unchanged()
            source.check_unchanged = lambda: None
        return NewVersion(files, trained_on, source.witness, deltas_follow=delta)

    def _find_base(self, source: Source, given: str | os.PathLike[str] | None) -> weights.Weights:
        location = weights.locate(os.fspath(given), os.getcwd()) if given else source.base
        if not location:
            raise WeightsError(
                "the adapter names no base model; publish that, and pass it as `base`"
            )
        return weights.identify(location, self._spool.root, as_base=True)

    def _write(
        self, run: str, state: _Run, new: NewVersion, source: Source, keep: int | None
    ) -> Manifest:
        def before_commit(head: Manifest | None) -> None:
            source.check_unchanged()
            check_still_ours(run, state.newest, head)

        folder = self._spool.checkpoints / run
        if self._has_lost_its_base(run, new):
            new = replace(new, change=None)
        manifest = state.newest = write_version(folder, new, before_commit)
        # A pruner may have looked just before this version came to need its base.
        if self._has_lost_its_base(run, new):
            manifest = state.newest = write_version(
                folder, replace(new, change=None), before_commit
            )
        if manifest.base:
            location = weights.locate(manifest.base.weights_dir, self._spool.root)
            version = retention.version_at(self._spool, location)
            if version and not retention.cancel_prune(self._spool, version):
                raise WeightsError(f"the base {location} has been pruned", "weights_not_found")
        if state.differ:
            state.differ.written(manifest)
        if keep is not None:
            try:
                retention.prune(self._spool, keep, run=run, delete=_delete_in_background)
            except (OSError, SetupError) as error:  # such as a request that cannot be read
                log.warning("old checkpoints stay, as it is unclear which are needed: %s", error)
        return manifest

    def _has_lost_its_base(self, run: str, new: NewVersion) -> bool:
        if not (new.change and new.change.alone):
            return False
        version = retention.Version(run, new.change.base.version)
        rescued = retention.cancel_prune(self._spool, version)
        return not rescued or read_manifest(version.folder(self._spool).path) != new.change.base
