"""`interlock verify` on a table of VNN-LIB instances, against any other verifier in the same run.

    python benchmarks/verify.py INSTANCES.csv [--peer 'NAME=COMMAND']... [--every N] [--cap SECONDS] [--processes N]

A peer's command may use {onnx}, {vnnlib}, {timeout} and {result}. Its answer is the last of holds, unsat, violated or
sat in the file {result}, or else in its output. Its start-up is the time that it takes on a property of one point
that plainly holds, and is taken off each instance. Ours is left in. An `expected` column is checked if there is one.
"""

import argparse
import csv
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from interlock.gates.prover.instances import COLUMNS, Instance, read_instances
from interlock.gates.prover.vnnlib import read_property

OURS = [str(Path(sys.executable).with_name("interlock")), "verify", "--json"]
ANSWERS = {"holds": "holds", "unsat": "holds", "violated": "violated", "sat": "violated"}
GRACE = 5.0


@dataclass(frozen=True)
class Run:
    result: str
    seconds: float


def run_process(command: str, instance: Instance, scratch: Path) -> Run:
    answer = scratch / "result"
    answer.write_text("")
    fields = {"onnx": instance.onnx, "vnnlib": instance.vnnlib, "timeout": round(instance.timeout_s), "result": answer}
    words = [word.format(**fields) for word in shlex.split(command)]
    started = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            output = process.communicate(timeout=instance.timeout_s + GRACE)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return Run("unknown", instance.timeout_s)
    seconds = time.perf_counter() - started
    said = re.findall(rf"(?<![\w/.-])({'|'.join(ANSWERS)})(?![\w/-])", answer.read_text() or output)
    return Run(ANSWERS[said[-1]] if said else "unknown", seconds)


def start_up(command: str, like: Instance, scratch: Path) -> float:
    claim, path = read_property(Path(like.vnnlib)), scratch / "plain.vnnlib"
    lines = [f"(declare-const X_{i} Real)" for i in range(claim.inputs)]
    lines += [f"(declare-const Y_{i} Real)" for i in range(claim.outputs)]
    lines += [f"(assert ({side} X_{i} 0.0))" for i in range(claim.inputs) for side in ("<=", ">=")]
    path.write_text("\n".join([*lines, "(assert (>= Y_0 1000000.0))", ""]))
    return sorted(run_process(command, Instance(scratch, like.onnx, str(path), 30), scratch).seconds for _ in range(5))[
        2
    ]


def run_ours(instances: list[Instance], scratch: Path) -> tuple[list[Run], float]:
    table = scratch / "instances.csv"
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *((each.onnx, each.vnnlib, each.timeout_s) for each in instances)])
    started = time.perf_counter()
    lines = subprocess.run([*OURS, "--instances", table], stdout=subprocess.PIPE, check=False).stdout.splitlines()
    seconds = time.perf_counter() - started
    return [Run(row["result"], row["seconds"]) for row in map(json.loads, lines)], seconds


def report(name: str, runs: list[Run], expected: list[str], whole: float, solving: float, ratio: str = "") -> int:
    solved = [(run.result, wanted) for run, wanted in zip(runs, expected, strict=True) if run.result != "unknown"]
    wrong = sum(wanted in ANSWERS and result != wanted for result, wanted in solved)
    slowest = max(run.seconds for run in runs)
    print(
        f"| {name} | {len(solved)} of {len(runs)} | {wrong} | {whole:.1f} | {solving:.1f} | {slowest:.2f} | {ratio} |"
    )
    sys.stdout.flush()
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("instances", type=Path)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--every", type=int, default=1, help="take every Nth instance")
    parser.add_argument("--cap", type=float, default=float("inf"), help="lower each time limit to this")
    parser.add_argument("--processes", type=int, default=0, help="also run every Nth instance as a process of its own")
    options = parser.parse_args()
    instances = [
        Instance(Path(), *(str((e.folder / p).resolve()) for p in (e.onnx, e.vnnlib)), min(e.timeout_s, options.cap))
        for e in read_instances(options.instances)[:: options.every]
    ]
    with options.instances.open(newline="") as file:
        votes = [row.get("expected", "") for row in csv.DictReader(file)][:: options.every]
    expected = votes if any(votes) else [""] * len(instances)

    print("| tool | solved | wrong | whole, s | solving, s | slowest, s | solving / our whole |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        scratch, alone = Path(folder), shlex.join(OURS) + " {onnx} {vnnlib} --timeout {timeout}"
        start_up(alone, instances[0], scratch)  # A first run compiles the kernel.
        runs, ours = run_ours(instances, scratch)
        wrong = report("interlock, one process", runs, expected, ours, sum(run.seconds for run in runs))
        tools = [("interlock, a process each", alone, options.processes)] if options.processes else []
        for name, command, every in [*tools, *((*peer.split("=", 1), 1) for peer in options.peer)]:
            idle = start_up(command, instances[0], scratch)
            runs = [run_process(command, instance, scratch) for instance in instances[::every]]
            solving = sum(run.seconds - idle for run in runs)
            ratio = "" if command == alone else f"{solving / ours:.1f}x"
            report(
                f"{name} (starts in {idle:.2f} s)", runs, expected[::every], solving + idle * len(runs), solving, ratio
            )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
