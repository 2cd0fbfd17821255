"""Releases of TRL that have not been tested, made by editing a copy of the installed one."""

import gc
import shutil
from pathlib import Path

import pytest
import trl

from rollout_client import SetupError
from rollout_client.trl import surface
from tests.support.harness import REPO

pytestmark = pytest.mark.model


@pytest.fixture
def trainers(tmp_path, monkeypatch):
    """The folder of trainers of a TRL 1.99, which seems to be installed."""
    shutil.copytree(Path(trl.__file__).parent / "trainer", tmp_path / "trainer")
    monkeypatch.setattr(trl, "__version__", "1.99.0")
    monkeypatch.setattr(trl, "__file__", str(tmp_path / "__init__.py"))
    gc.collect()  # before 3.11.8, a finalizer that prints a traceback in mid-parse breaks `ast`
    return tmp_path / "trainer"


def test_the_pinned_release_is_the_newest_tested_one():
    assert f"\ntrl=={surface.TESTED[-1]}." in (REPO / "constraints.txt").read_text()


def test_an_untested_release_that_has_everything_gets_a_warning(trainers):
    with pytest.warns(UserWarning, match=r"trl 1\.99\.0 has not been tested.* every name"):
        surface.check_release()


def test_an_untested_release_is_refused_for_each_thing_that_differs(trainers):
    def edit(module, old, new):
        path = trainers / f"{module}_trainer.py"
        path.write_text(path.read_text().replace(old, new) + f"# This was called {old}.\n")

    edit("async_grpo", "_put_in_buffer", "_enqueue")
    edit("grpo", "vllm_generation.sync_weights(", "vllm_generation.push(")
    (trainers / "rloo_trainer.py").unlink()
    with pytest.raises(SetupError) as caught:
        surface.check_release()
    for cause in (
        "its AsyncRolloutLoop has no _put_in_buffer",
        "its GRPOTrainer needs vllm_generation.push",
        "it has no RLOOTrainer",
        f"pip install 'trl=={surface.TESTED[-1]}.*'",
    ):
        assert cause in str(caught.value)
    assert "Distillation" not in str(caught.value)
