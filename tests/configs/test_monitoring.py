import json
import math
import re
import runpy
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml
from sites import COMMAND, Site, free_port, until

from interlock.daemon.notes import Alert

REPOSITORY = Path(__file__).parents[2]
PROMETHEUS, GRAFANA = REPOSITORY / "configs/prometheus", REPOSITORY / "configs/grafana"
RULES = [rule for group in yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((GRAFANA / "dashboards/interlock.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
QUERIES = [(panel["title"], target["expr"]) for panel in PANELS for target in panel["targets"]]


def test_each_rule_has_its_texts_a_runbook_section_and_a_unit_test():
    runbook = (REPOSITORY / "docs/runbook.md").read_text()
    cases = [
        case
        for each in yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
        for case in each["alert_rule_test"]
    ]
    for rule in RULES:
        name, texts = rule["alert"], rule["annotations"]
        assert texts["summary"] and texts["description"] and texts["runbook"] == f"docs/runbook.md#{name.lower()}"
        assert f"\n### {name}\n" in runbook
        assert {bool(case["exp_alerts"]) for case in cases if case["alertname"] == name} == {False, True}


@pytest.mark.parametrize("kind", Alert)
def test_each_of_the_daemons_own_alerts_has_a_rule(kind):
    assert any(f'kind="{kind}"' in rule["expr"] for rule in RULES)
    assert f"Kind `{kind}`" in (REPOSITORY / "docs/runbook.md").read_text()


def test_the_dashboard_is_what_grafanas_sdk_builds():
    assert json.loads(runpy.run_path(str(GRAFANA / "build_dashboard.py"))["build"]()) == DASHBOARD
    assert [each["name"] for each in DASHBOARD["templating"]["list"]] == ["datasource", "job", "instance", "slot"]
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS)
    assert all("$instance" in query for _, query in QUERIES)


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.system
def test_promtool_passes_the_config_and_each_rules_unit_test():
    promtool("check", "config", PROMETHEUS / "prometheus.yml")
    promtool("test", "rules", PROMETHEUS / "alerts.test.yml")


@contextmanager
def running(command, log):
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def prometheus(folder, text, target):
    """The shipped config, but for its port and its pace. Yields a function that asks a query."""
    shutil.copy(PROMETHEUS / "alerts.yml", folder)
    (folder / "prometheus.yml").write_text(text.replace("127.0.0.1:9464", f"127.0.0.1:{target}").replace("15s", "1s"))
    address = f"127.0.0.1:{free_port()}"

    def ask(query):
        try:
            with urllib.request.urlopen(
                f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
            ) as page:
                return json.load(page)["data"]["result"]
        except urllib.error.URLError as error:
            assert getattr(error, "code", 503) == 503, (query, error.read())  # it is still starting
            return []

    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"]
    with running(["prometheus", *flags, f"--web.listen-address={address}"], folder / "prometheus.log"):
        yield ask


@pytest.mark.system
def test_every_query_finds_data_in_a_prometheus_that_scrapes_the_demo(tmp_path):
    port, log = free_port(), tmp_path / "demo.log"
    with ExitStack() as stack:
        ask = stack.enter_context(prometheus(tmp_path, (PROMETHEUS / "prometheus.yml").read_text(), port))
        demo = stack.enter_context(
            running([COMMAND, "demo", "--keep", tmp_path / "demo", "--serve", "--port", port], log)
        )
        until(lambda: "The daemon stays up" in log.read_text() or demo.poll() is not None, 600, log.read_text)
        until(lambda: ask('rate(interlock_controller_steps_total{source="model"}[10s]) > 0'), what=log.read_text)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            promtool("check", "metrics", input=page.read().decode())

        values = {"$__rate_interval": "1m", "$__range": "1h"}

        def filled(query):
            return re.sub(r"\$\w+", lambda match: values[match[0]], query)

        for variable in DASHBOARD["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            values[f"${variable['name']}"] = "|".join({each["metric"][label] for each in ask(filled(selector))})
        assert all(values.values())
        for title, query in QUERIES:
            assert any(math.isfinite(float(each["value"][1])) for each in ask(filled(query))), title
            for metric in re.findall(r"interlock_\w+", query):
                assert ask(metric), title
        for rule in RULES:
            for selector in re.findall(r"(?:interlock_\w+|up)(?:\{.*?\})?", rule["expr"]):
                assert ask(selector), rule["alert"]
        assert ask('interlock_seat_info{seat="incumbent"} == 1') and ask(
            'interlock_gate_results_total{status="fail"} > 0'
        )
        assert not ask("ALERTS{severity='critical', alertstate='firing', alertname!='InterlockDown'}")


@pytest.mark.system
def test_the_commented_settings_scrape_a_daemon_that_needs_tls_and_a_token(tmp_path):
    port = free_port()
    # 127.1 is loopback to the kernel. To the daemon it is a host name, and so it asks for TLS and a token.
    with Site(tmp_path / "site", listen=f"127.1:{port}") as site:
        site.start()
        assert site.run("enroll-reader", "prometheus", "--out", tmp_path / "reader").returncode == 0
        text = re.sub(r"# (\w+:)", r"\1", (PROMETHEUS / "prometheus.yml").read_text())
        with prometheus(tmp_path, text.replace("/etc/prometheus/interlock", str(tmp_path / "reader")), port) as ask:
            until(lambda: ask("interlock_build_info"))
