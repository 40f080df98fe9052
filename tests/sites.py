"""A real site in a temporary folder: a small simulated plant, models of it, and a daemon to drive."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import yaml

from interlock.controller import traffic
from interlock.daemon.client import Client, daemon_runs
from interlock.daemon.reader import Reader
from interlock.daemon.state import StateFolder
from interlock.daemon.views import candidate_view, status_view

COMMAND = str(Path(sys.executable).with_name("interlock"))
SLOT = "heater"
NOISE = 0.2


def plant(rows, seed):
    """Simulated rows of density, flow and power."""
    random = np.random.default_rng(seed)
    x = random.uniform(2, 8, (rows, 2)).astype(np.float32)
    return x, (2 * x[:, 0] + x[:, 1] + random.normal(0, NOISE, rows)).astype(np.float32)


def write_table(path, rows, seed):
    x, y = plant(rows, seed)
    np.savetxt(path, np.column_stack([x, y]), fmt="%.6f", delimiter=",", header="density,flow,power", comments="")
    return path


def batch(rows, seed):
    """Simulated traffic as it is posted, under a controller that is worse than the model."""
    x, y = plant(rows, seed)
    acted = y + np.random.default_rng(seed).normal(0, 1, rows).astype(np.float32)
    return traffic.Batch(f"run{seed}", np.arange(rows), x, acted[:, None], measured=y[:, None]).encode()


def model(bias=0.0, top=40.0, sigma=NOISE):
    """The plant's own law plus `bias`, clamped to [0, top], with a sigma and a flag that rises outside the regime."""
    text = f"""
    <ir_version: 9, opset_import: ["" : 17]>
    heater (float[batch, 2] x) => (float[batch, 1] value, float[batch, 1] sigma, float[batch, 1] abstain)
    <float[2, 1] w = {{2, 1}}, float[1] b = {{{bias:.9f}}}, float low = {{0}}, float high = {{{top:.9f}}},
     float[2, 1] none = {{0, 0}}, float[1] s = {{{sigma:.9f}}}, float middle = {{5}}, float reach = {{3}}> {{
        raw = Gemm(x, w, b)
        value = Clip(raw, low, high)
        sigma = Gemm(x, none, s)
        centred = Sub(x, middle)
        away = Abs(centred)
        furthest = ReduceMax<axes = [1]>(away)
        outside = Greater(furthest, reach)
        abstain = Cast<to = 1>(outside)
    }}"""
    return onnx.parser.parse_model(text).SerializeToString()


def slot_fields(name=SLOT):
    return {
        "name": name,
        "task": "regression",
        "inputs": [{"name": each, "range": [0, 20], "regime": [2, 8]} for each in ("density", "flow")],
        "outputs": [{"name": "power", "unit": "MW", "limits": [0, 40]}],
        "data": {"train": "../train.csv", "holdout": "../holdout.csv"},
        "gates": {"accuracy": {"max_rmse": 0.4}, "reproducibility": {"waive": "Written by hand, so no recipe"}},
        "shadow": {"min_samples": 500, "min_duration": 0},
    }


def merged(base, changes):
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: merged(base.get(key), value) for key, value in changes.items()}
    return changes


def until(condition, seconds=60, what=""):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what() if callable(what) else what or condition}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Site:
    """As a context manager, it stops any daemon that it started."""

    def __init__(self, folder, slot=None, **settings):
        self.folder, self.process, self.feeds = folder, None, 0
        self.config, self.inbox, self.log = folder / "interlock.yaml", folder / "inbox" / SLOT, folder / "daemon.log"
        self.state, self.port = StateFolder(folder / "state"), free_port()
        self.url, self.slot_file = f"http://127.0.0.1:{self.port}", folder / "slots" / f"{SLOT}.yaml"
        self.inbox.mkdir(parents=True)
        self.slot_file.parent.mkdir()
        write_table(folder / "train.csv", 2000, seed=1)
        write_table(folder / "holdout.csv", 3000, seed=2)
        self.fields = slot_fields()
        self.edit(**(slot or {}))
        site = {"inbox": "inbox", "state": "state", "listen": f"127.0.0.1:{self.port}", "slots": ["slots/*.yaml"]}
        self.config.write_text(yaml.safe_dump(site | {"settle": 0.1, "rescan": 0.5, "workers": 1} | settings))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def edit(self, **changes):
        self.fields = merged(self.fields, changes)
        self.slot_file.write_text(yaml.safe_dump(self.fields))

    def start(self, prefix=(), **environment):
        with self.log.open("a") as log:
            command = [*prefix, COMMAND, "run", "-c", self.config]
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | environment)
        until(lambda: daemon_runs(self.state.root) or self.process.poll() is not None, what=self.log.read_text)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self, number=signal.SIGTERM):
        """The daemon's exit code."""
        process, self.process = self.process, None
        if process is None:
            return None
        process.send_signal(number)
        try:
            return process.wait(20)
        finally:
            process.kill()

    def run(self, *arguments):
        command = [COMMAND, *map(str, arguments), "-c", self.config]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    @cached_property
    def client(self):
        return Client(self.state.root)

    def call(self, path, **fields):
        """What a command asks of the daemon, without the cost of starting one."""
        return self.client.call(path, **fields)

    def read(self):
        return contextlib.closing(Reader.open(self.state.ledger))

    def status(self):
        with self.read() as reader:
            return status_view(reader)

    def alerts(self):
        return {alert["kind"]: alert["message"] for alert in self.status()["alerts"]}

    def show(self, name):
        with self.read() as reader:
            return candidate_view(reader, self.state.store, reader.find(name))

    def records(self, kind):
        with self.read() as reader:
            return [record for record in reader.records() if record.kind == kind]

    def submit(self, name, files, slot=SLOT):
        """The id, once the daemon has acknowledged it. `files` maps paths to bytes."""
        stored = {path: self.client.post("/files", body, "application/octet-stream") for path, body in files.items()}
        return self.call("/submit", slot=slot, name=name, files=stored)["id"]

    def drop(self, name, content):
        (self.inbox / name).write_bytes(content)

    def reaches(self, name, *states, seconds=60):
        """The row of `status` for the latest candidate of this name, once it is in one of `states`."""

        def row():
            rows = [row for row in self.status()["candidates"] if row["name"] == name]
            return rows and rows[-1]["state"] in states and rows[-1]

        return until(row, seconds, lambda: f"{name} in {states}: {self.status()}\n{self.log.read_text()}")

    def traffic_table(self, rows=3000):
        """Fresh recorded traffic, under a controller that is worse than the model."""
        self.feeds += 1
        x, y = plant(rows, seed=100 + self.feeds)
        acted = y + np.random.default_rng(self.feeds).normal(0, 1, rows)
        path = self.folder / f"traffic-{self.feeds}.csv"
        header = "density,flow,power,acted_power"
        np.savetxt(path, np.column_stack([x, y, acted]), fmt="%.6f", delimiter=",", header=header, comments="")
        return path

    def clear_shadow(self, name, table=None):
        identity = self.reaches(name, "SHADOW")["id"]
        fed = self.run("shadow", "feed", SLOT, table or self.traffic_table())
        assert fed.returncode == 0, fed.stderr
        until(lambda: self.show(identity)["awaits_approval"], what=lambda: self.show(identity)["trials"])
        return identity

    def promote(self, name, content):
        self.drop(name, content)
        identity = self.clear_shadow(name)
        assert self.call("/approve", candidate=identity, reason="a test")["state"] == "PROMOTED"
        return identity
