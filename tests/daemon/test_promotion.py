"""From a verdict to a controller and back, at a running daemon."""

import json
import signal
import urllib.error
import urllib.request

import pytest
from sites import SLOT, Site, model, until, write_table

from interlock.artifacts.errors import Refused
from interlock.artifacts.keys import load_keys
from interlock.artifacts.releases import Repository
from interlock.controller import Controller


def published(site):
    return Repository(site.state.releases, SLOT, load_keys(site.state.keys)).published()


def live_model(site):
    entry = published(site).model
    return entry and entry.id


def enrolled(site, name="plant-1"):
    assert site.run("enroll", SLOT, name, "--out", site.folder / name).returncode == 0
    path = site.folder / name / "controller.yaml"
    path.write_text(path.read_text().replace("poll: 2.0", "poll: 0.1"))
    return path


def test_two_rollbacks_and_a_restart_leave_the_first_model_live(site):
    site.start()
    a, b, c = (site.promote(f"{name}.onnx", model(bias)) for name, bias in [("a", 0.06), ("b", 0.04), ("c", 0.0)])
    with Controller.from_config(enrolled(site), fallback=lambda x: [1.0]) as controller:
        until(lambda: abs(controller.step([4, 4]).command[0] - 12.0) < 1e-4)
        assert site.call("/rollback", slot=SLOT, to=None, reason="noisy")["to"] == b
        done = site.run("rollback", SLOT, "--reason", "still noisy", "--wait")
        assert (done.returncode, "every controller has switched" in done.stdout) == (0, True)
        until(lambda: abs(controller.step([4, 4]).command[0] - 12.06) < 1e-4)
    site.stop(signal.SIGKILL)
    site.start()
    assert [site.show(each)["state"] for each in (a, b, c)] == ["PROMOTED", "QUARANTINE", "QUARANTINE"]
    assert (live_model(site), set(published(site).withdrawn)) == (a, {b, c})
    site.drop("c-again.onnx", model(0.0))
    assert site.reaches("c-again.onnx", "QUARANTINE")["id"] == c

    site.call("/regate", candidate=c, reason="the noise was a sensor")
    site.clear_shadow("c.onnx")
    with pytest.raises(Refused, match="frozen"):
        site.call("/approve", candidate=c, reason="back")
    site.call("/resume", slot=SLOT, reason="mended")
    site.call("/approve", candidate=c, reason="back")
    with pytest.raises(Refused, match="not an earlier model"):
        site.call("/rollback", slot=SLOT, to=b, reason="no")
    late = site.run("rollback", SLOT, "--to", "none", "--reason", "stop", "--wait", "--timeout", "0.2")
    assert (late.returncode, "plant-1" in late.stdout, live_model(site)) == (1, True, None)
    assert site.run("audit").returncode == 0


def test_nothing_is_approved_before_shadow_and_the_loser_is_gated_against_the_winner(site):
    site.start().drop("winner.onnx", model())
    winner = site.reaches("winner.onnx", "SHADOW")["id"]
    site.drop("loser.onnx", model(bias=0.08))
    loser = site.reaches("loser.onnx", "STAGING")["id"]
    for candidate in (winner, loser):
        refused = site.run("approve", candidate, "--reason", "in a hurry")
        assert (refused.returncode, "shadow" in refused.stderr) == (1, True)
    assert site.run("approve", winner, "--reason", " ").returncode == 2
    site.call("/approve", candidate=site.clear_shadow("winner.onnx"), reason="reviewed")
    assert "incumbent" in site.reaches("loser.onnx", "QUARANTINE")["reason"]
    assert sum(record.body["charged"] for record in site.records("look")) == 2
    approval = next(record for record in site.records("transition") if record.body["to"] == "PROMOTED")
    assert approval.body["reason"] == "reviewed"
    assert approval.actor not in ("", "interlock")


def test_a_tightened_limit_is_published_at_once_and_survives_a_rollback(site):
    site.start()
    site.promote("a.onnx", model(0.05))
    b = site.promote("b.onnx", model(0.0))
    with Controller.from_config(enrolled(site), fallback=lambda x: [1.0]) as controller:
        until(lambda: controller.step([8, 8]).source == "model")
        site.edit(outputs=[{"name": "power", "unit": "MW", "limits": [0, 20]}])
        until(lambda: controller.step([8, 8]).source == "fallback")
        assert (controller.step([4, 4]).source, live_model(site)) == ("model", b)
        until(lambda: sum(alert["kind"] == "proof" for alert in site.status()["alerts"]) == 2)
        answer = site.call("/rollback", slot=SLOT, to=None, reason="breaks the new limit")
        assert (answer["to"], "envelope" in answer["passed_over"]) == (None, True)
        until(lambda: controller.step([4, 4]).source == "fallback")
    assert published(site).signature.outputs[0].limits == (0, 20)


def test_an_unreadable_incumbent_blocks_and_one_for_other_columns_is_named(site):
    site.start()
    first = site.promote("first.onnx", model())
    stored = site.state.store.path(site.show(first)["digests"]["model"])
    stored.rename(aside := site.folder / "aside")
    site.drop("next.onnx", model(bias=0.001))
    assert f"the incumbent, {first}, cannot be read" in until(lambda: site.alerts().get("blocked"))
    assert site.show("next.onnx")["state"] == "RECEIVED"
    aside.rename(stored)
    site.edit(outputs=[{"name": "power", "unit": "kW", "limits": [0, 40]}])
    site.reaches("next.onnx", "SHADOW")
    assert first in json.dumps(site.show("next.onnx")["gates"][1]["checks"])
    assert live_model(site) is None


def test_a_thin_holdout_waits_without_blame_and_a_new_one_is_picked_up(site):
    write_table(site.folder / "holdout.csv", 12, seed=2)
    site.start().drop("good.onnx", model())
    assert "not enough evidence" in until(lambda: site.alerts().get("blocked")).lower()
    assert site.run("regate", "good.onnx", "--reason", "try", "--wait").returncode == 2
    write_table(site.folder / "holdout.csv", 3000, seed=3)
    site.reaches("good.onnx", "SHADOW")
    until(lambda: not site.alerts())


def test_a_single_look_holdout_refuses_a_second_model_and_an_edited_policy(tmp_path):
    with Site(tmp_path, {"looks": {"budget": 1}}) as site:
        site.start().drop("only.onnx", model())
        site.reaches("only.onnx", "SHADOW")
        (tmp_path / "holdout.csv").rename(tmp_path / "fresh.csv")
        site.edit(data={"holdout": "../fresh.csv"})
        site.stop(signal.SIGKILL)
        site.start().drop("second.onnx", model(bias=0.001))
        assert "looks are spent" in until(lambda: site.alerts().get("blocked"))
        assert site.show("only.onnx")["state"] == "SHADOW"
        site.call("/reject", candidate="second.onnx", reason="too late")
        site.edit(looks={"budget": 50}, gates={"accuracy": {"max_rmse": 0.5}})
        until(lambda: "voids the certificate" in site.alerts().get("blocked", ""))
        assert (site.show("only.onnx")["state"], len(site.records("look"))) == ("RECEIVED", 1)


def test_a_bad_edit_keeps_the_old_config_and_a_second_daemon_is_refused(site):
    site.start()
    second = site.run("run")
    assert (second.returncode, "another daemon" in second.stderr) == (2, True)
    site.edit(gates={"accuracy": {"max_rmse": -1}})
    assert "max_rmse" in until(lambda: site.alerts().get("config"))
    site.drop("good.onnx", model())
    site.reaches("good.onnx", "SHADOW")
    assert site.stop() == 0
    assert site.run("run").returncode == 78
    assert site.json("status")["running"] is False


def status_of(url, token=None, body=None):
    request = urllib.request.Request(url, body, {"Authorization": f"Bearer {token}"} if token else {})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def test_a_token_serves_one_slot_until_it_is_revoked(site):
    site.start()
    token = (enrolled(site).parent / "token").read_text().strip()
    timestamp, api = f"{site.url}/releases/{SLOT}/metadata/timestamp.json", f"{site.url}/api/v1/slots/{SLOT}"
    assert [status_of(timestamp, each) for each in (token, None, "guess")] == [200, 401, 401]
    assert status_of(timestamp.replace(SLOT, "other"), token) == 403
    assert status_of(f"{site.url}/releases/{SLOT}/../lock", token) == 404
    assert status_of(f"{api}/traffic", None, b"{}") == 401
    assert [status_of(f"{api}/report", token, body) for body in (b"{}", b"[", b" " * 70_000)] == [204, 400, 413]
    announced = {"Authorization": f"Bearer {token}", "Content-Length": str(10**11)}
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.urlopen(urllib.request.Request(f"{api}/traffic", b"", announced), timeout=20)
    assert site.run("revoke", "plant-1", "--reason", "stolen").returncode == 0
    assert status_of(timestamp, token) == 401
    assert token.encode() not in b"".join(path.read_bytes() for path in site.state.root.glob("ledger*"))
