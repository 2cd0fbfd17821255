import shutil
from pathlib import Path

from rollout_spool.checkpoints import manifest
from tests.support.publishing import publish


def test_a_run_has_a_head_though_all_that_was_listed_has_been_pruned(site, monkeypatch):
    old, new = Path(publish(site, 1)), Path(publish(site, 2))
    shutil.rmtree(old)
    list_names, stale = manifest.list_names, [[old.name]]
    monkeypatch.setattr(manifest, "list_names", lambda at: stale.pop() if stale else list_names(at))
    assert manifest.head_of(str(new.parent)).version == int(new.name)


def test_a_run_that_is_gone_or_has_only_a_users_folder_has_no_head(tmp_path):
    (tmp_path / manifest.version_name(1)).mkdir()
    assert manifest.head_of(str(tmp_path)) is manifest.head_of(str(tmp_path / "gone")) is None
