"""Proves or refutes linear properties of an ONNX graph over a box of inputs."""
