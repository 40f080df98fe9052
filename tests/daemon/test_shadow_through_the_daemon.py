import json
import signal

import numpy as np
import pytest
import urllib3
from gates.test_holdout_gas_turbine import turbine
from live_bench import steps
from sites import SLOT, Site, model, plant, until

from interlock.controller import Controller
from interlock.controller.traffic import BINARY, JSON
from interlock.daemon.feed import feed_table
from interlock.daemon.site import load_site


def feed(site, path):
    return feed_table(load_site(site.config), SLOT, path)


def write(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), "%.8g", ",", header=header, comments="")
    return path


def trial(site, name, kind, ready):
    """The first reading of this trial for which `ready` holds."""

    def reading():
        return next((each for each in site.show(name)["trials"] if each["name"] == kind and ready(each)), None)

    return until(reading, what=lambda: f"{site.show(name)['trials']}\n{site.log.read_text()}")


def after(site, name, count):
    return trial(site, name, "shadow", lambda each: each["evidence"]["counts"]["steps"] >= count)


def failures(reading):
    return {check["code"] for check in reading["checks"] if not check["passed"] and not check["blocked"]}


def post(site, token, body, form=BINARY):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": form}
    return urllib3.request("POST", f"{site.url}/api/v1/slots/{SLOT}/traffic", body=body, headers=headers)


def test_thin_traffic_waits_a_crash_loses_nothing_and_shared_drift_fails(tmp_path):
    with Site(tmp_path).start() as site:
        site.drop("a.onnx", model())
        site.reaches("a.onnx", "SHADOW")
        header, x = "density,flow,power,acted_power", np.loadtxt(tmp_path / "train.csv", delimiter=",", skiprows=1)
        feed(site, write(tmp_path / "replay.csv", header, x, x[:, 2] + 1))
        feed(site, write(tmp_path / "same.csv", header, np.tile([5, 5, 15, 16], (10_000, 1))))
        assert "will not count" in feed(
            site, write(tmp_path / "nan.csv", header, np.tile([np.nan, 5, 15, 16], (900, 1)))
        )
        reading = after(site, "a.onnx", 12_900)
        assert (reading["status"], reading["evidence"]["samples"]) == ("blocked", 1)
        assert site.run("approve", "a.onnx", "--reason", "in a hurry").returncode == 1

        token = site.call("/enroll", slot=SLOT, name="arm", url=None)["token"]
        first, second = steps(1000).take(slice(100)), steps(3000, seed=8)
        assert post(site, token, b"ILT1").status == 400
        assert post(site, token, json.dumps(first.to_json()), JSON).json() == {"rows": 100}
        assert post(site, token, second.encode()).status == 200
        site.stop(signal.SIGKILL)
        site.start()
        assert post(site, token, first.encode()).status == 200
        reading = trial(site, "a.onnx", "shadow", lambda each: each["evidence"]["counts"]["resent"])
        assert (reading["status"], reading["evidence"]["samples"]) == ("pass", 3101)
        site.call("/approve", candidate="a.onnx", reason="it passed")

        site.drop("b.onnx", model(top=39))
        site.reaches("b.onnx", "SHADOW")
        x, y = plant(3000, seed=9)
        feed(site, write(tmp_path / "drift.csv", header, x, y + 1, 2 * x[:, 0] + x[:, 1]))
        assert "RMSE" in site.reaches("b.onnx", "QUARANTINE")["reason"]
        assert failures(after(site, "b.onnx", 1)) == {"shadow.rmse", "shadow.coverage"}
        assert "RMSE" in until(lambda: site.alerts().get("watch"))
        assert site.show("a.onnx")["state"] == "PROMOTED"


@pytest.mark.slow
def test_a_real_controller_takes_models_through_canary_and_the_watch_rolls_one_back(tmp_path):
    canary = {"controllers": ["arm"], "min_samples": 500, "min_duration": 0}
    policy = {"promotion": "auto", "canary": canary, "watch": {"rollback": True, "window": 1000}}
    seeds = iter(range(100, 10_000))

    def drive(shift=0.0, hazard=False):
        for x, y in zip(*plant(100, next(seeds)), strict=True):
            controller.outcome(controller.step(x), y + shift, hazard)
        return True

    def drive_until(name, state, **plant):
        until(lambda: drive(**plant) and site.show(name)["state"] == state, what=lambda: site.show(name)["trials"])

    with Site(tmp_path, policy).start() as site:
        assert site.run("enroll", SLOT, "arm", "--out", tmp_path / "arm").returncode == 0
        with Controller.from_config(tmp_path / "arm" / "controller.yaml", lambda x: [15.0]) as controller:
            site.drop("a.onnx", model())
            good = site.reaches("a.onnx", "SHADOW")["id"]
            drive_until("a.onnx", "PROMOTED")
            assert trial(site, "a.onnx", "canary", bool)["evidence"]["skew"] < 1e-6

            site.drop("b.onnx", model(top=39))
            hazardous = site.reaches("b.onnx", "SHADOW")["id"]
            until(lambda: drive() and controller.model == hazardous)
            drive(hazard=True)
            assert "hazards" in site.reaches("b.onnx", "QUARANTINE")["reason"]
            until(lambda: controller.model == good)

            drive_until("a.onnx", "QUARANTINE", shift=1.0)
            until(lambda: controller.model == "")


@pytest.mark.slow
def test_the_published_case_is_quarantined_and_nothing_is_routed(tmp_path):
    """619 steps, 483 of high risk and 136 of low. Of those, 10 lie inside the regime."""
    routing = {"signals": ["contacts"], "risk": [{"name": "contact", "when": "contacts >= 1"}]}
    policy = {"routing": routing, "shadow": {"outcomes": "none", "max_difference": 0.5}, "promotion": "auto"}
    with Site(tmp_path, policy).start() as site:
        site.drop("a.onnx", model())
        site.reaches("a.onnx", "SHADOW")
        kind = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [483, 126, 10]))
        x = plant(619, seed=5)[0]
        x[kind == 1, 0] += 7
        acted = 2 * x[:, 0] + x[:, 1] + 0.0981 * 40
        feed(site, write(tmp_path / "steps.csv", "density,flow,contacts,acted_power", x, kind == 0, acted))
        assert "the eligible rate is 1.6%" in site.reaches("a.onnx", "QUARANTINE")["reason"]
        reading = after(site, "a.onnx", 619)
        assert failures(reading) == {"shadow.eligible"}
        assert reading["evidence"]["risk"] == {"low": 136, "high": 483}
        assert reading["evidence"]["difference_p95"] == pytest.approx(0.0981, rel=0.007)
        assert not list(site.state.releases.rglob("*.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "state"), [("validation.csv", "PROMOTED"), ("gt_2015.csv", "QUARANTINE")], ids=["its own years", "2015"]
)
def test_the_gas_turbine_against_a_linear_regression(tmp_path, shared, table, state):
    (data := tmp_path / "turbine").mkdir()
    slot, trained = turbine(shared, data)
    fields = slot(None).model_dump(mode="json", include={"inputs", "data"}, exclude_defaults=True)
    fields |= {"outputs": [{"name": "NOX", "limits": [-500, 500]}], "gates": {"accuracy": {"max_rmse": 6}}}
    source = data / table if (data / table).exists() else shared / "gas_turbine" / table
    train, rows = (np.loadtxt(path, delimiter=",", skiprows=1) for path in (data / "train.csv", source))
    weights = np.linalg.lstsq(np.c_[train[:, :9], np.ones(len(train))], train[:, 10])[0]
    header = f"{source.read_text().splitlines()[0]},acted_NOX"
    with Site(tmp_path, fields | {"promotion": "auto", "shadow": {"min_samples": 1000}}).start() as site:
        site.drop("nox.onnx", trained.onnx)
        site.reaches("nox.onnx", "SHADOW")
        path = write(tmp_path / "traffic.csv", header, rows, rows[:, :9] @ weights[:9] + weights[9])
        assert site.run("shadow", "feed", SLOT, path).returncode == 0
        reading = after(site, "nox.onnx", len(rows))
        print(*(check["message"] for check in reading["checks"]), reading["evidence"]["drift"], sep="\n")
        site.reaches("nox.onnx", state)
        assert failures(reading) >= ({"shadow.rmse", "shadow.coverage"} if state == "QUARANTINE" else set())
