"""What runs on the machine. Never imports torch."""

import os

# ONNX Runtime sends telemetry unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
