"""What a team assembles today to vet a model. It runs in an environment of its own: see requirements.txt.

Reads a path to a .pt2 or .onnx file from each line of standard input, and prints the seconds of each step as JSON.
The folder given as its argument holds holdout.parquet and incumbent.onnx, and each .onnx has a .pt2 beside it.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1"}

import mlflow
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import torch
import uncertainty_toolbox
from mlflow.models import MetricThreshold
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, CompareFunc, IterationResult
from sklearn.metrics import roc_auc_score

INPUTS, OUTPUTS, STARTS, STEPS, RANGE = 41, 6, 1024, 100, 5.0


def predict(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})


def evaluate(name, value, y):
    table = pd.DataFrame({"prediction": value.ravel(), "target": y.ravel()})
    with mlflow.start_run(run_name=name, nested=True):
        return mlflow.models.evaluate(data=table, predictions="prediction", targets="target", model_type="regressor")


def attack(module):
    """Projected gradient descent on each output's upper and lower limit."""
    worst = []
    for column in range(OUTPUTS):
        for sign in (1.0, -1.0):
            x = (torch.rand(STARTS, INPUTS) * 2 - 1) * RANGE
            for _ in range(STEPS):
                x.requires_grad_()
                reach = sign * module(x)[0][:, column]
                (gradient,) = torch.autograd.grad(reach.sum(), x)
                x = (x.detach() + 0.1 * gradient.sign()).clamp(-RANGE, RANGE)
            worst.append(reach.max().item())
    return worst


def compare(path, module, x):
    runner = OnnxrtRunner(SessionFromOnnx(path))
    graph = onnx.load(path).graph
    results = Comparator.run([runner], data_loader=[{graph.input[0].name: x}])
    expected = {tensor.name: part.numpy() for tensor, part in zip(graph.output, module(torch.tensor(x)), strict=True)}
    results.append(("torch", [IterationResult(expected, runner_name="torch")]))
    assert Comparator.compare_accuracy(results, compare_func=CompareFunc.simple(atol=1e-4, rtol=1e-4))


def vet(folder, candidate, incumbent):
    seconds, started = {}, time.perf_counter()

    def done(step):
        nonlocal started
        seconds[step], started = time.perf_counter() - started, time.perf_counter()

    program, path = torch.export.load(candidate.with_suffix(".pt2")), str(candidate)
    module = program.module().requires_grad_(False)
    if candidate.suffix == ".pt2":
        torch.onnx.export(program, f=(path := str(folder / "exported.onnx")), external_data=False, verbose=False)
    done("export")
    rows = pd.read_parquet(folder / "holdout.parquet").to_numpy(np.float32)
    x, y = np.ascontiguousarray(rows[:, :INPUTS]), rows[:, INPUTS:]
    value, sigma, abstain = predict(path, x)
    with mlflow.start_run():
        # As fair as the daemon is to itself: the incumbent is scored once, and no environment is inferred.
        if not incumbent:
            incumbent.append(evaluate("incumbent", predict(str(folder / "incumbent.onnx"), x)[0], y))
        logged = mlflow.onnx.log_model(onnx.load(path), name="model", pip_requirements=["onnxruntime"])
        threshold = MetricThreshold(threshold=1.0, min_absolute_change=1e-9, greater_is_better=False)
        with contextlib.suppress(mlflow.exceptions.MlflowException):
            result = evaluate("candidate", value, y)
            mlflow.validate_evaluation_results({"root_mean_squared_error": threshold}, result, incumbent[0])
        mlflow.register_model(logged.model_uri, "policy")
    done("mlflow")
    for column in range(OUTPUTS):
        columns = (value[:, column], sigma[:, column], y[:, column])
        uncertainty_toolbox.mean_absolute_calibration_error(*columns, num_bins=20, vectorized=True)
        uncertainty_toolbox.crps_gaussian(*columns)
    done("calibration")
    attack(module)
    done("attack")
    compare(path, module, x[:3072])
    done("parity")
    outside = np.random.default_rng(0).uniform(-RANGE, RANGE, (10_000, INPUTS)).astype(np.float32)
    scores = np.concatenate([abstain.ravel(), predict(path, outside)[2].ravel()])
    roc_auc_score(np.arange(len(scores)) >= len(x), scores)
    done("abstention")
    return seconds


def main():
    folder, incumbent = Path(sys.argv[1]), []
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    os.chdir(folder)
    mlflow.set_tracking_uri(f"sqlite:///{folder / 'mlflow.sqlite'}")
    for line in sys.stdin:
        print(json.dumps(vet(folder, Path(line.strip()), incumbent)), file=answers, flush=True)


if __name__ == "__main__":
    main()
