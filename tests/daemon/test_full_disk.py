"""A disk that is really full: a small tmpfs, mounted in a namespace of the test's own."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import release_site
from candidate_bench import script
from sites import SLOT, Site, batch, model, until

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.releases import published_release, published_roots
from interlock.controller import traffic
from interlock.controller.installed import Shelf
from interlock.controller.sidecar import pull
from interlock.daemon.audit import audit

pytestmark = pytest.mark.slow

UNSHARE = ("unshare", "--user", "--map-root-user", "--mount")
MIB = 1 << 20
RECIPE = b"""
import shutil, tempfile
with tempfile.TemporaryFile() as checkpoint:  # gone again by the time that anyone looks at the disk
    checkpoint.write(bytes(20 << 20))
shutil.copy("kept.bin", "model.pt")
"""


def in_a_namespace(test):
    @functools.wraps(test)
    def outer(tmp_path):
        if "INTERLOCK_TEST_MAY_MOUNT" in os.environ:
            return test(tmp_path)
        if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
            pytest.skip("user namespaces are not allowed here")
        command = [*UNSHARE, sys.executable, "-m", "pytest", "-q", "--tb=short", f"{__file__}::{test.__name__}"]
        return subprocess.run(command, env=os.environ | {"INTERLOCK_TEST_MAY_MOUNT": "1"}, check=True) and None

    return outer


def mount(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], check=True)
    return folder


def fill(folder, but=0):
    with (folder / "filler").open("ab", buffering=0) as file:
        with contextlib.suppress(OSError):
            while True:
                file.write(bytes(MIB))
        file.truncate(max(0, file.tell() - but))


@in_a_namespace
def test_a_candidate_waits_at_every_step_while_room_is_short_and_then_passes(tmp_path):
    import torch

    plant = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Hardtanh(0.0, 40.0))
    plant[0].weight.data = torch.tensor([[2.0, 1.0]])
    script(plant)(saved := tmp_path / "model.pt")
    gates = {name: {"waive": "not under test"} for name in ("calibration", "abstention")}
    gates["reproducibility"] = {"waive": None, "control": False}
    with Site(tmp_path / "site", {"gates": gates}, retry=0.2) as site:
        disk = mount(site.state.root)
        site.start()
        fill(disk)
        (folder := site.inbox / ".run").mkdir()
        for name in ("model.pt", "kept.bin"):
            shutil.copy(saved, folder / name)
        (folder / "train.py").write_bytes(RECIPE)
        (folder / "candidate.yaml").write_text("{model: model.pt, recipe: [python, train.py]}")
        folder.rename(site.inbox / "run")
        until(lambda: "cannot be copied into the store" in site.log.read_text(), what=site.log.read_text)
        with pytest.raises(BadEnvironment):
            site.submit("refused", {"candidate.onnx": model()})

        for room in (*(1 << power for power in range(14, 23)), 12 * MIB):
            fill(disk, but=room)
            site.process.send_signal(signal.SIGHUP)  # a reload ends the candidate's wait
            until(lambda: settled(site), 60, site.log.read_text)
        assert "QUARANTINE" not in (said := site.log.read_text()), said
        assert "No space left" in said
        (disk / "filler").unlink()
        site.process.send_signal(signal.SIGHUP)
        site.reaches("run", "SHADOW")
        assert "Traceback" not in site.log.read_text()
        assert audit(site.state, site.state.keys).problems == []


def settled(site):
    """Whether the scratch folder has stayed empty for a second, so that an attempt has come and gone."""
    for _ in range(50):
        time.sleep(0.02)
        if any(site.state.scratch.iterdir()):
            return False
    return True


@in_a_namespace
def test_a_full_daemon_still_tightens_limits_restarts_and_rolls_back(tmp_path):
    with Site(tmp_path / "site") as site:
        disk = mount(site.state.root)
        first, second = (
            site.start().promote("first.onnx", model(bias=0.1, top=35)),
            site.promote("second.onnx", model()),
        )

        def release():
            return published_release(site.state.releases, SLOT, published_roots(site.state.releases, SLOT))

        fill(disk)
        with pytest.raises(BadEnvironment):
            site.client.post(f"/slots/{SLOT}/traffic", batch(10_000, 7), traffic.BINARY)
        site.edit(outputs=[{"name": "power", "unit": "MW", "limits": [0, 36]}])
        until(lambda: release().signature.outputs[0].limits[1] == 36, what=site.log.read_text)
        site.stop(signal.SIGKILL)
        fill(disk)
        site.start()
        fill(disk)
        assert site.call("/rollback", slot=SLOT, to=None, reason="a test")["to"] == first
        assert (release().model.id, release().withdrawn) == (first, (second,))
        (disk / "filler").unlink()
        assert audit(site.state, site.state.keys).problems == []
        assert "Traceback" not in site.log.read_text()


@in_a_namespace
def test_a_full_controller_still_saves_new_limits_a_rollback_and_a_revert(tmp_path):
    disk = mount(tmp_path / "machine")
    site, (a, b, c) = release_site.Site(tmp_path), (release_site.affine(name, 9 + ord(name) % 9) for name in "abc")
    for model_, limit, withdrawn, code, runs in (
        (a, 40, (), 0, a),
        (b, 40, (), 0, b),
        (c, 30, (), 1, b),
        (a, 25, ("b", "c"), 0, a),
    ):
        if limit < 40:
            fill(disk)
        site.publish(model_, signature=release_site.heater(limit), withdrawn=withdrawn)
        assert pull(site.config, once=True) == code
        installed = (shelf := Shelf(disk)).read()
        assert (installed.model, installed.release.signature.outputs[0].limits[1]) == (runs, limit)
        assert shelf.intact(runs)
    fill(disk)
    assert (pull(site.config, revert=True), shelf.read().model) == (0, None)
    site.server.stop()
