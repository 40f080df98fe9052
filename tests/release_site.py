"""A small site for the controller's tests: real keys, a real repository, and a real HTTP server in front of it."""

import contextlib
import json
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from interlock.artifacts.keys import make_keys
from interlock.artifacts.releases import Repository
from interlock.controller import traffic
from interlock.controller.binding import Binding, State
from interlock.controller.config import Config, write_enrolment
from interlock.controller.distance import TrainingDistance
from interlock.controller.prediction import Abstention
from interlock.controller.puller import Puller
from interlock.controller.release import Entry, Release
from interlock.controller.risk import Routing
from interlock.controller.runner import Model
from interlock.controller.selftest import prepare_model
from interlock.controller.signature import Input, Output, Signature

TOKEN = "token-for-tests"
INPUTS = (Input("demand", (-20, 20), (-10, 10)), Input("last", (0, 40), unit="MW"))


def heater(limit=40, rules=("power - last <= 25",)):
    return Signature("regression", INPUTS, (Output("power", (0, limit), unit="MW"),), rules)


def onnx_of(nodes, inputs, outputs, **constants):
    def declared(tensors):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", size]) for name, size in tensors.items()]

    weights = [numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()]
    made = [helper.make_node(kind, given.split(), [result]) for kind, given, result in nodes]
    graph = helper.make_graph(made, "model", declared(inputs), declared(outputs), weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def entry_of(name, onnx, binding, signature=None, train=None, abstention=None, **more):
    distance = None if train is None else TrainingDistance.fit(train)
    prepared = json.loads(json.dumps(prepare_model(Model(onnx, binding), signature or heater(), distance)))
    return Entry.of(name, f"run-{name}", onnx, binding, abstention or Abstention(), prepared, {"rmse": 0.5}, **more)


def affine(name, offset, **more):
    """power = demand + offset"""
    onnx = onnx_of([("Gemm", "x w b", "y")], {"x": 2}, {"y": 1}, w=[[1], [0]], b=[offset])
    return entry_of(name, onnx, Binding("x", {"value": "y"}), **more)


def counter(name, stride, high=1e6):
    """Recurrent: its command rises by `stride` at each step of an episode."""
    nodes = [("Gemm", "x w b", "g"), ("Add", "g h", "y"), ("Identity", "y", "next")]
    onnx = onnx_of(nodes, {"x": 2, "h": 1}, {"y": 1, "next": 1}, w=[[0], [0]], b=[stride])
    return entry_of(name, onnx, Binding("x", {"value": "y"}, state=State("h", "next", (0.0,), (0.0,), (high,))))


def with_golden_of(entry, other):
    files, content = (entry.files[0], other.files[1]), (entry.content[0], other.content[1])
    return replace(entry, files=files, content=content)


class Server(ThreadingHTTPServer):
    """Serves `folder` under /releases, and keeps what is posted. `cut` names files to break off half way."""

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder, self.cut, self.refuse, self.trickle = folder, None, None, False
        self.requests, self.reports, self.traffic = [], [], []
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.refuse = 503
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"], self.client_address))
        path = self.server.folder / self.path.removeprefix("/releases/")
        if self.server.refuse or not path.is_file():
            return self.reply(self.server.refuse or 404)
        content = path.read_bytes()
        if self.server.trickle:
            self.reply(200, b"", len(content))
            for byte in content:
                time.sleep(0.02)
                self.wfile.write(bytes([byte]))
            return None
        self.close_connection = bool(self.server.cut and path.name.endswith(self.server.cut))
        return self.reply(200, content[: len(content) // 2] if self.close_connection else content, len(content))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.refuse or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(self.server.refuse or 401)
        if self.path.endswith("/report"):
            self.server.reports.append(json.loads(body))
        else:
            self.server.traffic.append(body)
        return self.reply(200)

    def reply(self, status, content=b"", length=0):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Site:
    def __init__(self, folder, signature=None):
        self.folder, self.serial, self.signature = folder, 0, signature or heater()
        self.keys = make_keys(folder / "keys", time.time())
        self.repository = Repository(folder / "releases", "heater", self.keys)
        self.server = Server(folder / "releases")
        self.machine = folder / "machine"
        self.config = self.enrol("rig")

    def enrol(self, name, **more):
        given = {"url": self.server.url, "token": TOKEN, "signature": self.signature, "poll": 0.05} | more
        folder = self.machine if name == "rig" else self.folder / name
        return write_enrolment(folder, slot="heater", name=name, trust_root=self.repository.trust_root, **given)

    def release(self, model, signature=None, routing=None, slot="heater", **more):
        self.serial += 1
        return Release(self.serial, slot, signature or self.signature, routing or Routing(), 7, "ab", model, **more)

    def publish(self, model, now=None, **more):
        self.repository.publish(self.release(model, **more), now or time.time())

    def puller(self, config=None, clock=time.time):
        return Puller(Config.read(config or self.config), clock)

    def pull(self, config=None):
        puller = self.puller(config)
        with contextlib.closing(puller.link):
            return puller.pull()

    def batches(self):
        return [traffic.decode(body, traffic.BINARY, self.signature) for body in self.server.traffic]


@pytest.fixture
def site(tmp_path):
    made = Site(tmp_path)
    yield made
    made.server.stop()
