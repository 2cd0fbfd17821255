"""Gets weights ready for the engine, on a thread of its own: fetched, verified and inspected."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollout_spool.checkpoints import weights
from rollout_spool.checkpoints.manifest import Manifest, Witness, read_manifest
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import WeightsError, WorkerError, describe
from rollout_spool.fs.files import refresh_path
from rollout_spool.launch import host_folders
from rollout_spool.launch.environment import scratch_folder, temp_folder
from rollout_spool.launch.settings import WorkerSettings
from rollout_worker.checkpoints import fetch
from rollout_worker.faults import Fault, fault_of
from rollout_worker.model import Model
from rollout_worker.scratch import own_folder

if TYPE_CHECKING:
    from rollout_worker.checkpoints.mirror import Mirrors


@dataclass(frozen=True)
class Prepared:
    model: Model
    weights_id: str
    base_id: str  # the same, unless these are an adapter
    version: int | None
    step: int | None
    witness: Witness | None
    check_unchanged: Callable[[], None]  # call once the engine has read the files
    release: Callable[[], None]  # and then this, after which a peer may change them


@dataclass(frozen=True)
class _Files:
    """A folder that holds some weights, for as long as its fingerprint stays as it is."""

    wanted: Weights
    folder: str
    weights_id: str
    fingerprint: str | None
    manifest: Manifest | None = None

    def check_unchanged(self) -> None:
        if self.fingerprint is None:
            return
        if not weights.is_same_state(self.fingerprint, found := _fingerprint(self.folder)):
            if self.folder != self.wanted.location:
                raise WorkerError(f"the worker's copy in {self.folder} was changed or removed")
            raise weights.changed_error(self.wanted.location, self.wanted.weights_id, found)


class Preparer:
    def __init__(
        self, inspect: Callable[[str, str | None], Model], settings: WorkerSettings
    ) -> None:
        self._inspect = inspect
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "preparer")
        self._mirrors: Mirrors | None = None
        self._verified: dict[Weights, _Files] = {}
        self._adapter_copies: list[str] = []
        self._has_cleared = False

    def prepare(self, wanted: Weights) -> Future[Prepared]:
        """Fails with `WeightsError` only. `fault_of` says whether they are really to blame."""
        return self._thread.submit(self._prepare, wanted)

    def prefetch(self, wanted: Weights) -> None:
        """Do the reading now. Any error will come up again if they are asked for."""
        if wanted.base:  # or it would be forgotten, and verified again for the next adapter
            self._thread.submit(self._prefetch, wanted.base)
        self._thread.submit(self._prefetch, wanted)

    def _prefetch(self, wanted: Weights) -> None:
        with ExitStack() as locks:
            self._files(wanted, locks)

    def _prepare(self, wanted: Weights) -> Prepared:
        try:
            with ExitStack() as locks:
                return self._prepare_with(wanted, locks)
        finally:
            if not self._has_cleared:  # only now is it known which mirror this engine reuses
                self._has_cleared = True
                self._thread.submit(host_folders.clear_unheld, temp_folder(self._settings))

    def _prepare_with(self, wanted: Weights, locks: ExitStack) -> Prepared:
        try:
            base = self._files(wanted.base or wanted, locks)
            adapter = self._files(wanted, locks) if wanted.base else None
            copy = self._copy_adapter(adapter) if adapter else None
            try:
                model = self._inspect(base.folder, copy)
            except WeightsError as error:  # speak of the user's folders, not of our copies
                for ours, files in ((copy, adapter), (base.folder, base)):
                    if ours and files and not files.wanted.on_hub:
                        error.message = error.message.replace(ours, files.wanted.location)
                raise
            finally:
                base.check_unchanged()
        except WeightsError:
            raise
        except Exception as error:
            raise WeightsError(f"{wanted.location}: {describe(error)}") from error
        top = adapter or base
        witness = top.manifest.witness if top.manifest else None
        if witness and model.signature_parts:  # an engine may inspect in a way of its own
            _check_config(witness.config, model.signature_parts, wanted)
        return Prepared(
            model,
            top.weights_id,
            base.weights_id,
            wanted.version,
            wanted.step,
            witness,
            base.check_unchanged,
            locks.pop_all().close,
        )

    def _files(self, wanted: Weights, locks: ExitStack) -> _Files:
        if wanted.on_hub:
            fetched = fetch.from_hub(wanted.location, self._settings.trust_remote_code)
            return _Files(wanted, *fetched, fingerprint=None)
        if wanted.version is None:  # the id of a plain folder starts with its fingerprint
            own = wanted.weights_id.partition("+")[0]
            return _Files(wanted, wanted.location, wanted.weights_id, own)
        known = self._verified.pop(wanted, None)
        if known is None or _fingerprint(known.folder) != known.fingerprint:
            known = self._verify(wanted, locks)
        if known.folder == wanted.location:  # a mirror knows for itself what it holds
            self._verified = dict([*self._verified.items()][-2:]) | {wanted: known}
        return known

    def _verify(self, wanted: Weights, locks: ExitStack) -> _Files:
        # Imported late, since they need packages that plain folders do not.
        from rollout_spool.checkpoints.chain import Link
        from rollout_worker.checkpoints.mirror import Mirrors

        manifest = read_manifest(wanted.location)
        if manifest is None or manifest.weights_id != wanted.weights_id:
            found = manifest.weights_id if manifest else "nothing"
            raise weights.changed_error(wanted.location, wanted.weights_id, found)
        if manifest.delta or manifest.deltas_follow:
            settings = self._settings
            self._mirrors = self._mirrors or Mirrors(temp_folder(settings), settings.max_mirrors)
            with own_folder():
                folder, lock = self._mirrors.open(wanted.location, manifest)
            locks.enter_context(lock)
            return _Files(wanted, folder, wanted.weights_id, _fingerprint(folder), manifest)
        before = _fingerprint(wanted.location)
        for name in manifest.files:
            deque(Link(wanted.location, manifest).read(name), maxlen=0)
        if extra := set(weights.model_files(wanted.location)) - manifest.files.keys():
            raise WeightsError(
                f"{wanted.location}/{min(extra)} is not in the checkpoint's manifest"
            )
        return _Files(wanted, wanted.location, wanted.weights_id, before, manifest)

    def _copy_adapter(self, adapter: _Files) -> str:
        """vLLM may read an adapter again whenever it likes, so the engine gets its own copy."""
        try:
            with own_folder():
                copy = scratch_folder("adapter-")
                self._adapter_copies.append(copy)
                for name in weights.model_files(adapter.folder):
                    os.makedirs(os.path.dirname(path := os.path.join(copy, name)), exist_ok=True)
                    shutil.copyfile(os.path.join(adapter.folder, name), path)
        finally:
            adapter.check_unchanged()
        return copy

    def release_all_but(self, models: Iterable[Model]) -> None:
        """Remove the copies of adapters that the engine no longer uses."""
        keep = [model.adapter.folder for model in models if model.adapter]
        for copy in set(self._adapter_copies) - set(keep):
            shutil.rmtree(copy, ignore_errors=True)
        self._adapter_copies = keep


def _check_config(trainers: dict[str, str], ours: dict[str, str], adapter: Weights) -> None:
    """The trainer may have held the text model alone, whose settings have no prefix."""
    for key, value in trainers.items():
        if (found := ours.get(f"text_config.{key}", ours.get(key, "not set"))) != value:
            raise WeightsError(
                f"{adapter.location} was trained with {key}={value}, and for its base that is "
                f"{found}. Set it in the base's config.json or in the worker's hf_overrides, or "
                'publish with allow_mismatch="config"',
                "witness_mismatch",
            )


def _fingerprint(folder: str) -> str:
    try:
        refresh_path(os.path.join(folder, "."))
        return weights.fingerprint(folder, weights.model_files(folder))
    except (WeightsError, OSError) as error:
        if fault_of(error) is Fault.PASSING:
            raise
        return f"no whole checkpoint ({describe(error)})"
