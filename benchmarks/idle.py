"""What an idle daemon costs with a long past: time to READY, processor and memory. Exits 1 past a limit.

The past candidates are copies of one real verdict, recorded through the ledger. One model is live and watched, and
/metrics is scraped every 15 s. The floor for the start is a Python that only imports the daemon.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sites import SLOT, Site, model, until

from interlock.daemon.ledger import Ledger
from interlock.daemon.lifecycle import Move
from interlock.daemon.verdicts import candidate_id

MAX_READY, MAX_CORE, MAX_MEMORY = 2.0, 0.01, 150e6
SCRAPE_INTERVAL = 15


def make_past(site: Site, count: int, in_inbox: int) -> None:
    site.start()
    site.promote("live.onnx", model())
    site.drop("biased.onnx", model(bias=2))
    site.reaches("biased.onnx", "QUARANTINE")
    for number in range(in_inbox):
        site.drop(f"left-{number}.onnx", model(bias=2))
    until(lambda: len(list(site.inbox.glob("*.verdict.txt"))) == in_inbox + 2, 600)
    site.stop()
    ledger, store = Ledger(site.state.ledger, time.time), site.state.store
    verdict = ledger.find("biased.onnx").verdict
    with ledger.transaction():
        for number in range(count):
            tree = store.put_json({"candidate.onnx": store.put(model(bias=3 + number / count))})
            identity = candidate_id(SLOT, tree)
            ledger.append("received", SLOT, {"name": f"run-{number}", "tree": tree, "source": "submit"}, identity)
            ledger.append("verdict", SLOT, verdict, identity)
            ledger.move(ledger.find(identity), Move.FAIL, verdict["summary"])
    ledger.close()


def seconds_to_ready(site: Site, systemd: socket.socket) -> float:
    started = time.perf_counter()
    site.start(NOTIFY_SOCKET=systemd.getsockname(), WATCHDOG_USEC="60000000")
    while b"READY=1" not in systemd.recv(4096):
        pass
    return time.perf_counter() - started


def processor_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=10_000)
    parser.add_argument("--in-inbox", type=int, default=1000, help="further entries that authors left in the inbox")
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Site(Path(folder), settle=1, rescan=5) as site,  # the defaults
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        systemd.bind(f"{folder}/notify")
        systemd.settimeout(60)
        make_past(site, options.candidates, options.in_inbox)
        os.sync()
        floors, starts = [], []
        for _ in range(3):
            site.stop()
            started = time.perf_counter()
            subprocess.run([sys.executable, "-c", "import interlock.daemon.process"], check=True)
            floors.append(time.perf_counter() - started)
            starts.append(seconds_to_ready(site, systemd))
        time.sleep(8)  # the watch's worker starts
        daemon = psutil.Process(site.process.pid)
        family = [daemon, *daemon.children(recursive=True)]
        before = processor_seconds(family)
        scrapes = max(1, options.seconds // SCRAPE_INTERVAL)
        for _ in range(scrapes):
            urllib.request.urlopen(f"{site.url}/metrics").close()
            time.sleep(SCRAPE_INTERVAL)
        core = (processor_seconds(family) - before) / (scrapes * SCRAPE_INTERVAL)
        status = dict(line.split(":", 1) for line in Path(f"/proc/{daemon.pid}/status").read_text().splitlines())
        peak, workers = int(status["VmHWM"].split()[0]) * 1024, sum(each.memory_info().rss for each in family[1:])
    ready, floor = statistics.median(starts), statistics.median(floors)
    print(f"ready      {ready:.2f} s, {ready / floor:.2f} times the imports alone (limit {MAX_READY:g} s)")
    print(f"processor  {core:.2%} of a core, workers included (limit {MAX_CORE:.0%})")
    print(f"memory     {peak / 1e6:.0f} MB at its peak (limit {MAX_MEMORY / 1e6:.0f}); workers {workers / 1e6:.0f} MB")
    return int(ready >= MAX_READY or core >= MAX_CORE or peak >= MAX_MEMORY)


if __name__ == "__main__":
    sys.exit(main())
