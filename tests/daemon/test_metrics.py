import json
import math
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sites import SLOT, model, until

from interlock.daemon.tallies import margins


def scrape(site):
    with urllib.request.urlopen(f"{site.url}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return [sample for family in families for sample in family.samples]


def value(site, metric, **labels):
    (found,) = [s for s in scrape(site) if s.name == f"interlock_{metric}" and labels.items() <= s.labels.items()]
    return found.value


def series(site):
    """Apart from the labels that name the model in a seat."""
    return sorted(
        (s.name, [each for each in s.labels.items() if s.name != "interlock_seat_info" or each[0] in ("slot", "seat")])
        for s in scrape(site)
    )


@pytest.mark.slow
def test_a_thousand_names_add_no_series(site):
    site.start()
    before = series(site)
    assert all(name.startswith("interlock_") for name, _ in before)
    assert {sample.value for sample in scrape(site) if sample.name.endswith("results_total")} == {0}
    for number in range(1000):
        (site.inbox / f"run-{number}").symlink_to("/nowhere")
    (site.inbox.parent / "no-such-slot").mkdir()
    (site.inbox.parent / "no-such-slot" / "stray.onnx").write_bytes(b"x")
    until(lambda: site.log.read_text().count("-> QUARANTINE") == 1001, 120)
    assert value(site, "candidates", state="QUARANTINE") == 1000
    assert value(site, "gate_results_total", gate="export", status="fail") == 1000
    assert series(site) == before


def test_the_metrics_follow_a_model_from_the_gates_to_the_fleet(site):
    site.start()
    before = series(site)
    assert math.isnan(value(site, "check_margin_ratio", check="accuracy.rmse"))
    site.drop("biased.onnx", model(bias=2))
    site.reaches("biased.onnx", "QUARANTINE")
    assert -4.3 < value(site, "check_margin_ratio", check="accuracy.rmse") < -3.9  # an RMSE of 2 against 0.4
    name = 'a "good"\\ one.onnx'
    site.drop(name, model())
    identity = site.clear_shadow(name)
    assert 0.4 < value(site, "check_margin_ratio", check="accuracy.rmse") < 0.52
    exposed = {sample.labels.get("check") for sample in scrape(site)}
    assert set(margins(site.show(identity)["gates"])) <= exposed
    assert value(site, "awaiting_approval") == value(site, "trial_progress_ratio", trial="shadow") == 1
    assert value(site, "holdout_looks_left") == 48
    assert value(site, "gate_duration_seconds_count", gate="accuracy") == 2
    site.call("/approve", candidate=identity, reason="a test")
    assert value(site, "seat_info", seat="incumbent", id=identity, name=name) == 1
    assert value(site, "seat_info", seat="shadow") == 0

    token = site.call("/enroll", slot=SLOT, name="press", url=None)["token"]
    assert value(site, "controllers", release="silent") == 1

    def report(**fields):
        headers = {"Authorization": f"Bearer {token}"}
        url = f"{site.url}/api/v1/slots/{SLOT}/report"
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(fields).encode(), headers)).close()

    serial = int(value(site, "release_serial"))
    report(serial=serial - 1, in_step=True, steps=100, model_steps=90, rejections={"abstained": 7, "made-up": 3})
    assert value(site, "controllers", release="behind") == 1
    assert value(site, "controller_rejections_total", reason="other") == 3
    report(serial=serial, in_step=True, steps=10, model_steps=5)  # it has restarted
    assert value(site, "controllers", release="current") == 1
    assert value(site, "controller_steps_total", source="model") == 95
    assert series(site) == before
    site.stop()
    site.start()
    assert value(site, "check_margin_ratio", check="accuracy.rmse") > 0.4
