"""Wall-clock time of the reading commands and the pages, with a short past and a long one.

A command's floor is a bare `python -c pass`, and a page's is /healthz.

    python benchmarks/commands.py [--candidates 10000]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from idle import make_past
from sites import COMMAND, SLOT, Site

COMMANDS = ("--help", "status", "status --json", "show live.onnx")
PAGES = ("/metrics", "/", f"/slots/{SLOT}")


def median(work: Callable[[], object]) -> float:
    runs = []
    for _ in range(11):
        started = time.perf_counter()
        work()
        runs.append(time.perf_counter() - started)
    return statistics.median(runs)


def timings(site: Site) -> dict[str, str]:
    def command(*words: str) -> float:
        return median(partial(subprocess.run, words, cwd=site.folder, stdout=subprocess.DEVNULL, check=True))

    def page(path: str) -> float:
        return median(lambda: urllib.request.urlopen(site.url + path).read())

    floor = command(sys.executable, "-c", "pass")
    found = {"python -c pass": f"{floor * 1e3:.0f} ms"}
    for words in COMMANDS:
        seconds = command(COMMAND, *words.split())
        found[words] = f"{seconds * 1e3:.0f} ms, {seconds / floor:.1f}x"
    site.start()
    return found | {f"GET {path}": f"{page(path) * 1e3:.1f} ms" for path in ("/healthz", *PAGES)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--candidates", type=int, default=10_000)
    many, columns = parser.parse_args().candidates, []
    for count in (0, many):
        # In memory only so that making the past is quick; the commands read from the page cache either way.
        with tempfile.TemporaryDirectory(dir="/dev/shm") as name, Site(Path(name)) as site:
            make_past(site, count, in_inbox=0)
            columns.append(timings(site))
    print(f"| | 2 candidates | {many + 2:,} candidates |\n|---|---|---|")
    for name in columns[0]:
        print(f"| `{name}` | {columns[0][name]} | {columns[1][name]} |")


if __name__ == "__main__":
    main()
