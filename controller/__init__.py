"""What runs on the machine. Never imports torch."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime sends telemetry unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from interlock.controller.config import BadControllerConfig
    from interlock.controller.controller import Controller
    from interlock.controller.loop import Decision

__all__ = ["BadControllerConfig", "Controller", "Decision"]

_HOMES = {"BadControllerConfig": "config", "Controller": "controller", "Decision": "loop"}


def __getattr__(name: str) -> Any:
    """On first use, as the daemon imports this package too and must not load ONNX Runtime."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
