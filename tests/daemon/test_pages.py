"""The status pages and the evidence report, as served and as a browser draws them."""

import base64
import html
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from xml.etree import ElementTree

import pytest
from sites import SLOT, Site, model, until

from interlock.daemon.pictures import pictures_of

NAME = '<img src=x onerror="document.title=1">{{7*7}}$\\frac$.onnx'
UNIT = "$\\nonsense{$<b>"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    slot = {"outputs": [{"name": "power", "unit": UNIT, "limits": [0, 40]}]}
    with Site(tmp_path_factory.mktemp("pages"), slot) as site:
        site.start().promote("good.onnx", model())
        site.drop(NAME, model(top=45))
        site.refused = site.reaches(NAME, "QUARANTINE")["id"]
        site.call("/enroll", slot=SLOT, name="plant-1", url=None)
        yield site


def get(site, path):
    with urllib.request.urlopen(site.url + path) as page:
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        return page.read().decode()


def pictures(page):
    found = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return {caption: " ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for caption, svg in found}


def test_pages_show_slots_models_fleet_and_history_and_keep_names_as_text(live):
    front, slot = get(live, "/"), get(live, f"/slots/{SLOT}")
    for page in (front, slot):
        assert "<img" not in page
        assert NAME in html.unescape(page)
        assert f'reports/{live.refused}"' in page
        assert "1 PROMOTED" in page
    assert "never heard from" in slot
    assert "SHADOW -&gt; PROMOTED" in slot
    for path in ("/slots/other", "/reports/000000000000"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            get(live, path)


def test_a_report_leads_with_its_limits_keeps_the_failure_and_ends_with_digests(live):
    page = get(live, f"/reports/{live.refused}")
    order = re.findall(r'<section id="([\w-]+)"', page)
    assert (order[:3], order[-1]) == (["verdict", "limits", "export"], "digests")
    assert "reproducibility was not run: Written by hand" in page
    assert "3,000 rows inside the regime" in page
    assert "Breached" in page
    assert live.show(live.refused)["digests"]["model"] in page
    drawn = pictures(page)
    assert len(drawn) == 5
    assert "counterexample" in drawn["Reachable range against the limits"]
    assert UNIT in drawn["Reachable range against the limits"]
    assert "incumbent" in drawn["Error on the holdout, with its confidence bounds"]
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_the_command_writes_the_report_with_shadow_in_it(live):
    assert live.run("report", "good.onnx", "--out", path := live.folder / "good.html").returncode == 0
    assert "what acted" in pictures(path.read_text())["Live traffic, as it came in"]
    assert "Proved over the whole range" in path.read_text()


def drawn(name, checks=(), **evidence):
    (picture,) = pictures_of({"name": name, "checks": checks, "evidence": evidence})
    return base64.b64decode(picture.uri.partition(",")[2]).decode()


def test_a_picture_of_many_outputs_shows_the_one_that_failed():
    figures = {"unit": "", "value": 1, "low": 0, "high": 2, "limit": 3, "baselines": {}}
    outputs = [{"name": f"joint_{index}", **figures} for index in range(30)]
    failed = [{"code": "a.b", "subject": "joint_29", "passed": False, "observed": 2, "limit": 1}]
    assert "joint_29" in drawn("accuracy", failed, outputs=outputs, metric="rmse")
    assert "joint_29" in drawn("parity", [failed[0] | {"subject": "other", "passed": True}] * 30 + failed)
    band = {"low": 0, "high": 1, "error": [1] * 29 + [4], "bound": [1] * 29 + [5]}
    variable = {"name": "flow", "trained": None, "bands": [band], "outside_regime": []}
    assert "joint_29" in drawn("generalisation", outputs=outputs, variables=[variable])


def test_pages_and_reports_do_not_look_well_once_the_slot_has_left_the_live_model_behind(site):
    identity = site.start().promote("good.onnx", model())
    site.edit(outputs=[{"name": "power", "unit": "MW", "limits": [0, 30]}])
    until(lambda: site.alerts().get("proof"))
    page = get(site, f"/reports/{identity}")
    assert 'id="verdict" class="edge-fail"' in page
    assert "not proved under the slot's later ones" in html.unescape(page)
    assert "not published" not in get(site, "/")
    site.edit(inputs=site.fields["inputs"][::-1])
    until(lambda: "not published" in get(site, "/"))


@pytest.mark.system
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize(("path", "images"), [("/", 0), (f"/slots/{SLOT}", 0), ("/reports/{}", 5)])
def test_a_browser_draws_each_page_with_no_error_and_runs_nothing(live, tmp_path, path, images):
    from PIL import Image

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--enable-logging=stderr", "--window-size=1100,2000"]
    flags += [f"--user-data-dir={tmp_path}", f"--screenshot={tmp_path / 'page.png'}", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, live.url + path.format(live.refused)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert "CONSOLE" not in done.stderr  # where the browser reports a blocked or missing resource
    assert done.stdout.count("<img") == images
    assert re.search(r"<title>.* Interlock</title>", done.stdout)
    colours = {colour for _, colour in Image.open(tmp_path / "page.png").convert("RGB").getcolors(1 << 24)}
    assert (0xFB, 0xE4, 0xE2) in colours  # the QUARANTINE badge, so the styles were applied
