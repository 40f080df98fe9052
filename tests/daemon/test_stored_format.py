"""`format_1/` is a site as format 1 left it. Every later version must open it, so it is never made again.

Its data is simulated. `first.onnx` and `second.onnx` were promoted, `biased.onnx` failed its gates, and `third.onnx`
is in shadow with 200 rows of traffic. Its keys were thrown away.
"""

import shutil
import time
from pathlib import Path

import pytest
from sites import SLOT, Site, batch, until

from interlock.artifacts.keys import make_keys
from interlock.artifacts.releases import published_release, published_roots
from interlock.controller import Controller, traffic
from interlock.daemon.audit import audit
from interlock.daemon.ledger import Ledger
from interlock.daemon.manifest import thaw
from interlock.daemon.traffic import TrafficLog

STATES = {"first.onnx": "RETIRED", "second.onnx": "PROMOTED", "biased.onnx": "QUARANTINE", "third.onnx": "SHADOW"}


@pytest.fixture
def old(tmp_path):
    with Site(tmp_path) as site:
        shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
        Ledger(site.state.ledger, time.time).close()  # migrates it, as a start would
        yield site


def test_it_opens_whole_and_passes_its_audit(old):
    found = audit(old.state, old.state.keys)
    assert (found.problems, found.files) == ([], len({*old.state.store.digests(), *old.state.sealed.digests()}))
    assert {row["name"]: row["state"] for row in old.status()["candidates"]} == STATES
    assert all(old.show(name)["gates"] for name in STATES)
    release = published_release(old.state.releases, SLOT, published_roots(old.state.releases, SLOT))
    assert release.model.name == "second.onnx"
    assert thaw(old.records("policy")[-1].body["manifest"], old.state).slot.signature == release.signature
    entries = TrafficLog(old.state.traffic).read(SLOT, 0)
    assert [len(traffic.decode(each.body, each.content_type, release.signature)) for each in entries] == [200]


def test_a_daemon_serves_from_it_and_can_roll_it_back(old):
    make_keys(old.state.keys, time.time())
    enrolled = old.start().run("enroll", SLOT, "rig", "--out", old.folder / "rig")
    assert enrolled.returncode == 0, enrolled.stderr
    with Controller.from_config(old.folder / "rig" / "controller.yaml", fallback=lambda x: 0.0) as controller:
        until(lambda: controller.model, what=controller.status)
        assert controller.step([5, 5]).command == pytest.approx(15)
    old.client.post(f"/slots/{SLOT}/traffic", batch(10, 1), traffic.BINARY)
    assert old.call("/rollback", slot=SLOT, to=None, reason="a test")["to"] == old.show("first.onnx")["id"]
    assert audit(old.state, old.state.keys).problems == []
