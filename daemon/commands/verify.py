"""`interlock verify`: the envelope's prover on VNN-LIB properties."""

import functools
import json
import math
import os
import sys
import time
from pathlib import Path

import click

from interlock.artifacts.errors import BadConfig
from interlock.daemon.commands import BAD_USAGE, REFUSED, a_path, app, json_option

# Many models under this size stay loaded, because tables come back to them.
_SMALL_BYTES = 4 * 2**20


@app.command()
@click.argument("model", type=a_path(), required=False, metavar="[MODEL.onnx]")
@click.argument("spec", type=a_path(), required=False, metavar="[SPEC.vnnlib]")
@click.option(
    "--instances", type=a_path(), metavar="FILE.csv", help="Many properties, in the columns onnx, vnnlib and timeout_s."
)
@click.option("--timeout", type=float, help="Seconds per property: 300 by default, and a cap on a table's timeout_s.")
@click.option("--threads", type=click.IntRange(1, 256), help="Default: one per core.")
@json_option
def verify(
    model: Path | None,
    spec: Path | None,
    instances: Path | None,
    timeout: float | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Prove or refute VNN-LIB properties of an ONNX model. Exits with 1 unless all of them hold."""
    if (instances is None) == (model is None) or (model is None) != (spec is None):
        raise BadConfig("give either MODEL.onnx and SPEC.vnnlib, or --instances FILE.csv")
    if timeout is not None and not 0 < timeout < math.inf:
        raise BadConfig(f"--timeout must be a positive number of seconds, not {timeout:g}")

    from threadpoolctl import threadpool_limits

    from interlock.gates.prover import verify as prover
    from interlock.gates.prover.instances import Instance, read_instances
    from interlock.gates.prover.kernel_cache import load_kernel
    from interlock.gates.prover.vnnlib import read_property

    rows = read_instances(instances) if instances else [Instance(Path(), str(model), str(spec), timeout or 300.0)]
    small, large = (functools.lru_cache(maxsize=count)(prover.Network) for count in (64, 1))
    load_kernel()
    # The search has threads of its own, and numpy's would only spin beside them.
    threadpool_limits(1)
    status = 0
    for row in rows:
        started = time.perf_counter()
        try:
            claim, seconds = read_property(row.folder / row.vnnlib), min(row.timeout_s, timeout or math.inf)
            path = row.folder / row.onnx
            loaded = (small if path.stat().st_size < _SMALL_BYTES else large)(path)
            seconds -= time.perf_counter() - started
            verdict = prover.verify(loaded, claim, seconds, threads or len(os.sched_getaffinity(0)))
            status = max(status, 0 if verdict.result == "holds" else REFUSED)
        except (BadConfig, OSError) as error:
            if instances is None:
                raise
            verdict, status = prover.Verdict("unknown", reason=str(error)), BAD_USAGE
        seconds = round(time.perf_counter() - started, 4)
        if as_json:
            line = {"onnx": row.onnx, "vnnlib": row.vnnlib, "result": verdict.result, "seconds": seconds}
            print(json.dumps(line | {"counterexample": verdict.counterexample, "reason": verdict.reason}), flush=True)
            continue
        print(f"{verdict.result:9}{seconds:8.3f} s  {row.onnx}  {row.vnnlib}  {verdict.reason}".rstrip(), flush=True)
        if verdict.counterexample is not None and instances is None:
            print("\n".join(f"  X_{index} = {value!r}" for index, value in enumerate(verdict.counterexample)))
    sys.exit(status)
