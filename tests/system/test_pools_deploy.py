"""The files in extras/deploy, as far as they can be checked with no systemd or cluster running."""

import re
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests import scripted
from tests.cluster_rig.node import Node
from tests.support import BIN, REPO

UNIT = REPO / "extras/deploy/rollout-worker@.service"
MANIFEST = list(yaml.safe_load_all((REPO / "extras/deploy/kubernetes.yaml").read_text()))


@pytest.mark.cluster
def test_systemd_has_no_complaint_about_the_unit(tmp_path):
    unit = tmp_path / "rollout-worker@0.service"
    unit.write_text(UNIT.read_text().replace("/opt/rollout-spool/bin", str(BIN)))
    with Node() as node:
        done = node.run("systemd-analyze", "verify", unit)
    assert "rollout-worker" not in done.stderr  # a misspelt key is only a warning


@pytest.mark.parametrize("resource", MANIFEST, ids=lambda resource: resource["kind"])
def test_the_manifest_fits_the_kubernetes_schema(resource):
    assert kubernetes_validate.validate(resource, "1.37", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        misspelt = resource | {"spec": resource["spec"] | {"replica": 1}}
        kubernetes_validate.validate(misspelt, "1.37", strict=True)


@pytest.mark.parametrize(
    "flags",
    [
        re.findall(r"--\S+", UNIT.read_text().partition("ExecStart=")[2]),
        MANIFEST[1]["spec"]["template"]["spec"]["containers"][0]["args"],
    ],
    ids=["systemd", "kubernetes"],
)
def test_a_worker_with_the_deployed_flags_serves_and_exits_cleanly_on_sigterm(site, flags):
    (site.folder / "worker.toml").touch()
    places = {"/shared|/etc/rollout-spool|%C": site.folder, "=/cache": f"={site.folder}/cache"}
    for theirs, ours in (places | {"/opt/engine": BIN.parent, "%I": 0}).items():
        flags = [re.sub(theirs, str(ours), flag) for flag in flags]
    with subprocess.Popen([BIN / "rollout-worker", *flags, f"--engine={scripted.NAME}"]) as worker:
        try:
            assert site.record(site.by_hand("x"))["error"] is None
        finally:
            worker.terminate()
    assert worker.returncode == 0
