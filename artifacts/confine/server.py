"""The fork server. It is sent sockets and never reads from them, so no child inherits another job's data."""

import gc
import importlib
import os
import signal
import socket
import sys
import traceback
import warnings

from interlock.artifacts.confine import warden
from interlock.artifacts.confine.job import Warmth

MODULES = {
    Warmth.NUMPY: ["numpy", "numpy.random"],
    Warmth.TORCH: [
        "torch",
        *(f"torch.onnx._internal.torchscript_exporter.symbolic_opset{opset}" for opset in range(7, 21)),
        "torch.utils.serialization",
        "safetensors.torch",
        "onnx",
        "interlock.artifacts.export.torch_export",
    ],
    Warmth.TRAINING: ["torch._dynamo"],
    Warmth.PROGRAMS: [
        "torch.export.pt2_archive._package",
        "torch.export._trace",
        "torch._inductor.codecache",
        "torch._inductor.sizevars",
        "torch.fx.experimental.validator",
        "sympy.tensor.tensor",
    ],
    Warmth.EXPORTER: ["onnxscript.optimizer", "torch.onnx._internal.exporter._compat"],
}


def serve(requests: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.disable()
    while True:
        warmth, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
        if not warmth:
            return
        for level in range(warmth[0] + 1):
            _preload(MODULES[Warmth(level)])
        for descriptor in descriptors:
            if os.fork() == 0:
                try:
                    requests.close()
                    gc.enable()
                    warden.serve(socket.socket(fileno=descriptor))
                except ConnectionError:
                    pass  # the client has gone
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            os.close(descriptor)


def _preload(modules: list[str]) -> None:
    for module in modules:
        try:
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(module)
        except ImportError:  # some are private to torch, and may move; a child imports what it needs
            continue
    gc.freeze()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
