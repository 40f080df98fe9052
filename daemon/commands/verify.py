"""`interlock verify`: the envelope's prover on VNN-LIB properties."""

import functools
import json
import math
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from interlock.artifacts.errors import BadConfig
from interlock.daemon.commands import BAD_USAGE, REFUSED, Json, app

# Many models under this size stay loaded, because tables come back to them.
_SMALL_BYTES = 4 * 2**20
_INSTANCES = typer.Option(metavar="FILE.csv", help="Many properties: a table with the columns onnx, vnnlib, timeout_s.")


@app.command()
def verify(
    model: Annotated[Path | None, typer.Argument(metavar="MODEL.onnx", show_default=False)] = None,
    spec: Annotated[Path | None, typer.Argument(metavar="SPEC.vnnlib", show_default=False)] = None,
    instances: Annotated[Path | None, _INSTANCES] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds per property: 300 by default, and a cap on a table's timeout_s.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=256, help="Default: one per core.")] = None,
    as_json: Json = False,
) -> None:
    """Prove or refute VNN-LIB properties of an ONNX model. Exits with 1 unless all of them hold."""
    if (instances is None) == (model is None) or (model is None) != (spec is None):
        raise BadConfig("give either MODEL.onnx and SPEC.vnnlib, or --instances FILE.csv")
    if timeout is not None and not 0 < timeout < math.inf:
        raise BadConfig(f"--timeout must be a positive number of seconds, not {timeout:g}")

    from threadpoolctl import threadpool_limits

    from interlock.gates.prover import verify as prover
    from interlock.gates.prover.instances import Instance, read_instances
    from interlock.gates.prover.search import load_kernel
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
    raise typer.Exit(status)
