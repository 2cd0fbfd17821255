import selectors

import psutil
import pytest

from rollout_spool.launch.settings import WorkerSettings
from rollout_worker.supervisor.engine import handle
from tests.support import scripted


@pytest.mark.parametrize("shell", ["_GUARD", "_SWEEPER"])
def test_a_start_that_cannot_spawn_its_shells_leaves_nothing(shell, tmp_path, monkeypatch):
    monkeypatch.setattr(handle, shell, [str(tmp_path / "missing")])
    settings = WorkerSettings(engine=scripted.NAME, tmp_dir=str(tmp_path))
    children = psutil.Process().children()
    with selectors.DefaultSelector() as selector, pytest.raises(FileNotFoundError, match="missing"):
        handle.EngineLauncher(settings, selector).launch()
    assert not list(tmp_path.iterdir())
    assert set(psutil.Process().children()) <= set(children)
