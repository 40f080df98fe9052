"""Programs that share no code with the controller read what it reads, and agree with it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from release_site import INPUTS, Site, affine, entry_of, heater, onnx_of
from sites import until

from interlock.artifacts.keys import rotate_keys
from interlock.artifacts.releases import Repository
from interlock.controller import Controller
from interlock.controller.binding import Binding
from interlock.controller.prediction import Abstention
from interlock.controller.risk import RiskRule, Routing
from interlock.controller.sidecar import pull
from interlock.controller.signature import Output, Signature

ROOT = Path(__file__).parents[2]

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server { listen 127.0.0.1:PORT; root releases; }
}
"""

TUF_JS = """
const { Updater } = require("tuf-js");
const [base, folder] = process.argv.slice(1);
(async () => {
  const updater = new Updater({
    metadataBaseUrl: `${base}/metadata`, targetBaseUrl: `${base}/targets`, metadataDir: folder, targetDir: folder,
  });
  await updater.refresh();
  for (const name of ["release.json", "model.onnx"])
    await updater.downloadTarget(await updater.getTargetInfo(name), `${folder}/${name}`);
})().catch((error) => { console.error(String(error)); process.exit(1); });
"""


def needs(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")


@pytest.fixture
def nginx(site):
    needs("nginx")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (site.folder / "nginx.conf").write_text(NGINX.replace("PORT", str(port)))

    def listens():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(["nginx", "-e", "stderr", "-p", site.folder, "-c", "nginx.conf"]) as server:
        try:
            until(listens)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.system
def test_tuf_js_and_the_controller_read_the_repository_through_nginx(site, nginx):
    needs("node")
    if subprocess.run(["node", "-e", 'require("tuf-js")'], capture_output=True).returncode:
        pytest.skip("node cannot find tuf-js; install it, and set NODE_PATH")
    client = site.folder / "js"
    client.mkdir()
    shutil.copy(site.machine / "root.json", client)
    site.config.write_text(site.config.read_text() + f"releases_url: {nginx}\n")

    def fetch():
        return subprocess.run(["node", "-e", TUF_JS, f"{nginx}/heater", client], capture_output=True, text=True)

    for model in (affine("a", 12), affine("b", 14)):
        site.publish(model)
        assert fetch().stderr == ""
        assert (client / "model.onnx").read_bytes() == model.content[0]
        assert json.loads((client / "release.json").read_text())["model"]["id"] == site.pull().model.id == model.id
        keys = rotate_keys(site.folder / "keys", time.time(), replace_root=True)
        site.repository = Repository(site.folder / "releases", "heater", keys)
    (site.folder / "releases" / "heater" / "targets" / f"{model.files[0]}.model.onnx").write_bytes(
        model.content[0][::-1]
    )
    assert "hash" in fetch().stderr.lower()


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    needs("cmake", "c++")
    build = tmp_path_factory.mktemp("cpp")
    configured = subprocess.run(["cmake", "-S", ROOT / "examples" / "cpp", "-B", build], capture_output=True, text=True)
    if "Could not find a package configuration file" in configured.stderr:
        pytest.skip("needs onnxruntime-cpp and nlohmann_json under CMAKE_PREFIX_PATH")
    assert configured.returncode == 0, configured.stderr
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "controller"


def regression(train):
    nodes = [("Gemm", "x w b", "y"), ("Gemm", "x v", "g"), ("Abs", "g", "s")]
    onnx = onnx_of(nodes, {"x": 2}, {"y": 1, "s": 1}, w=[[1], [0.5]], b=[2], v=[[0], [0.1]])
    signature = heater(limit=25, rules=("abs(power - last) <= 9",))
    binding = Binding("x", {"value": "y", "sigma": "s"})
    return signature, entry_of("a", onnx, binding, signature, train, Abstention((3.8,))), {}


def classifier(train):
    signature = Signature("classification", INPUTS, (Output("push", (0, 2), ("left", "stay", "right")),))
    onnx = onnx_of([("Gemm", "x w", "y")], {"x": 2}, {"y": 3}, w=[[-0.4, 0, 0.4], [0, 0.05, 0]])
    thresholds = {"min_confidence": 0.5, "min_margin": 0.3}
    return signature, entry_of("a", onnx, Binding("x", {"logits": "y"}), signature, train), thresholds


@pytest.mark.system
@pytest.mark.parametrize("case", [regression, classifier])
def test_the_cpp_example_decides_as_the_python_controller_does(example, tmp_path, case):
    random = np.random.default_rng(0)
    signature, model, thresholds = case(random.uniform([-10, 0], [7, 40], (2000, 2)))
    risk = (RiskRule("far", "high", ("training_distance > 1.2",)), RiskRule("bump", "medium", ("abs(force) > 0.9",)))
    site = Site(tmp_path, signature)
    site.publish(model, routing=Routing(max_consecutive=3, signals=("force",), risk=risk, **thresholds))
    site.pull()
    rows = random.uniform([-11, -1, -1], [11, 41, 1], (3000, 3)).astype(np.float32)
    rows[random.random(rows.shape) < 0.01] = np.nan
    with Controller.from_config(site.config, lambda x: 0) as controller:
        decisions = [controller.step(row[:2], {"force": row[2]}) for row in rows]
    site.server.stop()
    text = "".join(" ".join(map(repr, row)) + "\n" for row in rows.tolist())
    lines = subprocess.check_output([example, site.machine], input=text, text=True).splitlines()
    assert len({decision.reason for decision in decisions}) >= 9
    for line, decision in zip(lines, decisions, strict=True):
        source, said = line.split()
        assert source == decision.source
        assert (
            float(said) == pytest.approx(np.ravel(decision.command)[0], abs=1e-5)
            if source == "model"
            else said == decision.reason
        )


@pytest.mark.system
def test_the_cpp_example_follows_swaps_and_reports_what_it_loaded(example, site):
    def step():
        print("1 10", file=process.stdin, flush=True)
        answer = process.stdout.readline().strip()
        pull(site.config, once=True)
        return answer, site.server.reports[-1]["model"], site.server.reports[-1]["in_step"]

    with subprocess.Popen([example, site.machine], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert step() == ("fallback no_model", "", False)
        for model, expected in [
            (affine("a", 12), "model 13"),
            (None, "fallback no_model"),
            (affine("b", 14), "model 15"),
        ]:
            site.publish(model)
            site.pull()
            assert step() == (expected, model.id if model else "", True)
        site.publish(affine("c", 16))
        site.pull()
        golden = site.machine / "current" / "golden.json"
        golden.write_bytes(affine("a", 12).content[1])
        assert step() == ("fallback no_model", "", False)
        assert "golden vector 0 fails" in site.server.reports[-1]["error"]


@pytest.mark.slow
def test_the_small_distribution_pulls_without_the_daemon_or_its_libraries(site):
    source = shutil.copytree(ROOT / "controller", site.folder / "source")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", site.folder / "dist", source], check=True)
    with zipfile.ZipFile(next(site.folder.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site.folder / "lib")
    packaged = {path.name for path in site.folder.glob("lib/interlock/*/*.py")}
    assert packaged == {path.name for path in ROOT.glob("controller/*.py")}
    script = """
import sys
from importlib.metadata import distribution
for absent in "click pydantic torch scipy onnx interlock.daemon interlock.artifacts".split():
    sys.modules[absent] = None
(command,) = distribution("interlock-controller").entry_points
main = command.load()
assert main.__code__.co_filename.startswith(sys.path[1]), main.__code__.co_filename
main()
"""
    site.publish(model := affine("a", 12))
    environment = os.environ | {"PYTHONPATH": str(site.folder / "lib")}
    subprocess.run([sys.executable, "-c", script, "pull", "--once"], cwd=site.machine, env=environment, check=True)
    assert (site.machine / "current" / "model.onnx").read_bytes() == model.content[0]
