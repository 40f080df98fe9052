"""Wall-clock time of the reading commands, against a bare `python -c pass`, with a short past and a long one.

python benchmarks/commands.py [--candidates 10000]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from idle import make_past
from sites import COMMAND, Site

COMMANDS = (["--help"], ["status"], ["status", "--json"], ["show", "live.onnx"])


def seconds(command: list[str], folder: Path) -> float:
    runs = []
    for _ in range(11):
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        runs.append(time.perf_counter() - started)
    return statistics.median(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=10_000)
    print("| command | candidates | seconds | times a bare Python |\n|---|---|---|---|")
    for count in (0, parser.parse_args().candidates):
        # In memory only so that making the past is quick; the commands read from the page cache either way.
        with tempfile.TemporaryDirectory(dir="/dev/shm") as name, Site(folder := Path(name)) as site:
            make_past(site, count, in_inbox=0)
            floor = seconds([sys.executable, "-c", "pass"], folder)
            for arguments in COMMANDS:
                taken = seconds([COMMAND, *arguments], folder)
                print(f"| `{' '.join(arguments)}` | {count + 2:,} | {taken:.3f} | {taken / floor:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
