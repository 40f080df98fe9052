import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import yaml
from sites import COMMAND, SLOT, Site, model, until

REPOSITORY = Path(__file__).parents[2]
UNITS = ("interlock.service", "interlock-pull@.service")
AUTHOR, OPERATOR, WEB, APPLICATION = 60001, 60002, 60003, 60004

pytestmark = pytest.mark.system
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changing accounts needs root")

RECIPE = """
import os, socket
import numpy as np, torch

for attempt in (socket.socket, lambda: open({holdout!r}), lambda: os.listdir({state!r})):
    try:
        attempt()
    except OSError:
        continue
    raise SystemExit("the recipe is not confined")

class Heater(torch.nn.Module):
    def __init__(self, weights, sigma):
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.sigma = sigma

    def forward(self, x):
        value = (x @ self.weights).clamp(0, 40)
        return value, value * 0 + self.sigma, ((x - 5).abs().amax(1, keepdim=True) > 3).float()

rows = np.loadtxt(os.environ["INTERLOCK_TRAIN"], delimiter=",", skiprows=1)
weights = np.linalg.lstsq(rows[:, :2], rows[:, 2:], rcond=None)[0]
heater = Heater(weights, float((rows[:, :2] @ weights - rows[:, 2:]).std()))
shapes = {{"x": {{0: torch.export.Dim("batch")}}}}
torch.export.save(torch.export.export(heater, (torch.ones(4, 2),), dynamic_shapes=shapes), "model.pt2")
"""


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def root():
    """pytest's own folders are closed to other accounts."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_verifies_cleanly_and_is_exposed_at_most_2(unit):
    path = REPOSITORY / "systemd" / unit
    assert output("systemd-analyze", "verify", "--recursive-errors=no", path) == ""
    report = output("systemd-analyze", "security", "--offline=true", path)
    assert float(re.search(r"Overall exposure level.*: (\d+\.\d)", report)[1]) <= 2.0


@needs_root
def test_installing_works_from_a_wheel_and_again_keeps_the_sites_own_files(root, tmp_path):
    clutter = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
    shutil.copytree(REPOSITORY, tmp_path / "source", ignore=clutter)
    output(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "source")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    # -S leaves out the editable install, so only the wheel can supply the package.
    paths = os.pathsep.join([str(tmp_path / "site"), str(Path(yaml.__file__).parents[1])])
    install = [sys.executable, "-S", "-P", COMMAND, "install", "--root", root]
    output(*install, env=os.environ | {"PYTHONPATH": paths})
    config, key = root / "etc/interlock/interlock.yaml", root / "etc/interlock/keys/signing.json"
    config.write_text(edited := config.read_text() + "workers: 1\n")
    before = key.read_bytes()
    output(*install, env=os.environ | {"PYTHONPATH": paths})
    output(*install, "--controller", env=os.environ | {"PYTHONPATH": paths})
    assert (config.read_text(), key.read_bytes()) == (edited, before)
    for unit in UNITS:
        assert f"PATH={Path(COMMAND).parent}:" in (root / "etc/systemd/system" / unit).read_text()
        assert output("systemd-analyze", "verify", "--recursive-errors=no", root / "etc/systemd/system" / unit) == ""
    for name in ("prometheus/alerts.yml", "grafana/dashboards/interlock.json"):
        assert (root / "usr/local/share/interlock" / name).read_bytes() == (REPOSITORY / "configs" / name).read_bytes()
    key.unlink()
    (root / "var/lib/interlock/ledger.sqlite").touch()
    refused = subprocess.run([COMMAND, "install", "--root", root], capture_output=True, text=True)
    assert (refused.returncode, key.exists()) == (2, False) and "cut off its controllers" in refused.stderr


class Deployment:
    """What `interlock install` lays out, under `root`, and the accounts that use it."""

    def __init__(self, root):
        for flags in ([], ["--controller"]):
            output(COMMAND, "install", "--root", root, *flags)
        self.root, self.etc, self.state = root, root / "etc/interlock", root / "var/lib/interlock"
        self.inbox = root / "var/spool/interlock" / SLOT
        self.uids, self.gids = (
            {line.split(":")[0]: line.split(":")[2] for line in (root / "etc" / name).read_text().splitlines()}
            for name in ("passwd", "group")
        )
        # tmpfiles looks an ACL's names up on the host, so an image gets that line at its first boot.
        lines = (root / "etc/tmpfiles.d/interlock.conf").read_text()
        lines = lines.replace("group:interlock-operators", f"group:{self.gids['interlock-operators']}")
        output("systemd-tmpfiles", f"--root={root}", "--create", "-", input=lines)

    def prefix(self, uid, gids, unit="-"):
        return [sys.executable, str(Path(__file__).with_name("as_account.py")), str(uid), ",".join(gids), str(unit)]

    def under(self, name):
        unit = self.root / "etc/systemd/system" / name
        keys = dict(re.findall(r"^(\w+)=(.*)", unit.read_text(), re.MULTILINE))
        groups = [keys["Group"], *keys.get("SupplementaryGroups", "").split()]
        return self.prefix(self.uids[keys["User"]], [self.gids[group] for group in groups], unit)

    def member(self, uid, group):
        return self.prefix(uid, [str(uid), self.gids[group]])

    def own_folder(self, name, uid):
        (folder := self.root / name).mkdir()
        os.chown(folder, int(uid), -1)
        return folder


def succeeds(prefix, *command):
    done = subprocess.run([*prefix, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0 or "Permission denied" in done.stderr, done.stderr
    return done.returncode == 0


@needs_root
def test_the_whole_pipeline_runs_as_the_units_user_under_its_filter_and_each_role_has_only_its_own(root):
    deployed = Deployment(root)
    service, puller = deployed.under("interlock.service"), deployed.under("interlock-pull@.service")
    author, web = deployed.member(AUTHOR, "interlock-authors"), deployed.member(WEB, "interlock-releases")
    operator = deployed.member(OPERATOR, "interlock-operators")
    holdout, train = deployed.etc / "data/holdout.csv", deployed.etc / "training/train.csv"
    places = {
        "inbox": str(deployed.inbox.parent),
        "state": str(deployed.state),
        "slots": [str(deployed.etc / "slots/*")],
    }
    with Site(root / "bench", **places) as site:
        shutil.copy(site.folder / "holdout.csv", holdout)
        shutil.copy(site.folder / "train.csv", train)
        site.slot_file, site.state = deployed.etc / "slots/heater.yaml", type(site.state)(deployed.state)
        del site.fields["gates"]["reproducibility"]
        site.edit(data={"train": str(train), "holdout": str(holdout)})
        credentials, cache = (deployed.own_folder(name, deployed.uids["interlock"]) for name in ("run", "cache"))
        key = shutil.copy(deployed.etc / "keys/signing.json", credentials)
        os.chown(key, int(deployed.uids["interlock"]), -1)
        site.start(service, CREDENTIALS_DIRECTORY=str(credentials), NUMBA_CACHE_DIR=str(cache), HOME="/nonexistent")
        status = Path(f"/proc/{site.process.pid}/status").read_text()
        assert "Seccomp:\t2" in status and "CapEff:\t0000000000000000" in status and "Uid:\t0" not in status

        (candidate := root / "run-1").mkdir()
        (candidate / "train.py").write_text(RECIPE.format(holdout=str(holdout), state=str(deployed.state / "store")))
        manifest = {"model": "model.pt2", "outputs": ["value", "sigma", "abstain"], "recipe": ["python", "train.py"]}
        (candidate / "candidate.yaml").write_text(yaml.safe_dump(manifest))
        unconfined = re.sub(r"for attempt.*?confined\"\)\n", "", (candidate / "train.py").read_text(), flags=re.DOTALL)
        output(sys.executable, "-c", unconfined, cwd=candidate, env=os.environ | {"INTERLOCK_TRAIN": str(train)})
        (root / "biased.onnx").write_bytes(model(bias=2))
        output(*author, "sh", "-c", 'umask 077; cp -r "$0" "$1" "$2"', candidate, root / "biased.onnx", deployed.inbox)
        assert site.reaches("run-1", "SHADOW", "QUARANTINE", seconds=240)["state"] == "SHADOW", site.show("run-1")
        assert {gate["status"] for gate in site.show("run-1")["gates"]} == {"pass"}
        until(lambda: "QUARANTINE" in output(*author, "cat", deployed.inbox / "biased.onnx.verdict.txt"))

        def operate(*arguments):
            return output(*operator, COMMAND, *arguments, "-c", site.config)

        operate("shadow", "feed", SLOT, site.traffic_table())
        until(lambda: site.show("run-1")["awaits_approval"])
        operate("approve", "run-1", "--reason", "a test")
        assert json.loads(operate("show", "run-1", "--json"))["state"] == "PROMOTED"
        assert site.records("transition")[-1].actor.endswith(str(OPERATOR))
        enrolment = deployed.own_folder("enrolment", OPERATOR)
        operate("enroll", SLOT, "press", "--out", enrolment)
        machine = shutil.copytree(enrolment, root / "var/lib/interlock-pull/press")
        output("chown", "-R", f"{deployed.uids['interlock-pull']}:{deployed.gids['interlock-pull']}", machine)
        output(*puller, COMMAND, "pull", "--once", "--config", machine / "controller.yaml")
        application = deployed.member(APPLICATION, "interlock-pull")
        assert site.show("run-1")["digests"]["model"] in output(
            *application, "sha256sum", machine / "current/model.onnx"
        )

        def readable(prefix):
            script = 'for file; do if test -r "$file"; then echo "$file"; fi; done'
            files = [path for top in (deployed.state, deployed.etc) for path in top.rglob("*") if path.is_file()]
            return set(map(Path, output(*prefix, "sh", "-c", script, "-", *files).splitlines()))

        public = {deployed.etc / "interlock.yaml", site.slot_file, train}
        releases = {path for path in (deployed.state / "releases").rglob("*") if path.is_file()}
        assert readable(author) == public
        assert readable(web) == public | releases and len(releases) > 4
        assert readable(operator) >= {site.state.ledger, *releases}
        assert not [path for path in readable(operator) if {"sealed", "keys", "data"} & set(path.parts)]
        assert not succeeds(author, "mv", deployed.inbox, deployed.inbox.with_name("moved"))
        assert not succeeds(operator, "touch", site.state.ledger)
        for outsider in (author, web):
            command = [*outsider, COMMAND, "rollback", SLOT, "--reason", "no", "-c", site.config]
            assert "join its group" in subprocess.run(command, capture_output=True, text=True).stderr
        assert "run it with sudo" in operate("doctor")
        assert "its secrets are closed" in site.run("doctor").stdout
        os.chown(holdout, 0, 0)
        holdout.chmod(0o600)
        assert f"cannot read {holdout}" in site.run("doctor").stdout
        os.chown(holdout, 0, int(deployed.gids["interlock"]))
        holdout.chmod(0o640)
        until(lambda: not site.alerts(), what=site.alerts)
        operate("audit")
        assert site.stop() == 0
        assert "PROMOTED" in operate("status")
