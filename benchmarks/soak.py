"""A daemon takes 1,000 candidates and 10 million rows of simulated traffic. Exits 1 if what it holds keeps growing.

In each round, candidates come through the inbox and all but one fail. That one reads its rows in shadow, beside the
incumbent's watch, and is promoted. Every fifth promotion is rolled back.
"""

import argparse
import contextlib
import http.client
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sites import SLOT, Site, batch, model, until

from interlock.controller import traffic

ROUNDS, BATCH_ROWS = 20, 10_000
# From the second quarter of the run to the last, each figure's highest reading may rise by this much.
ALLOWED = {"daemon MB": 5, "workers MB": 30, "descriptors": 4, "threads": 3, "series": 0, "traffic MB": 17}


def one_round(site: Site, web: http.client.HTTPConnection, token: str, number: int, count: int, rows: int) -> None:
    names = [f"run-{number}-{each}.onnx" for each in range(count)]
    for each, name in enumerate(names):
        site.drop(name, model(bias=(2 if each else 0) + (number * count + each) * 1e-6))
    identity = site.reaches(names[0], "SHADOW", seconds=600)["id"]
    headers = {"Authorization": f"Bearer {token}", "Content-Type": traffic.BINARY}
    web.close()  # it may have been idle for longer than the daemon keeps it
    for each in range(batches := rows // BATCH_ROWS):
        web.request("POST", f"/api/v1/slots/{SLOT}/traffic", batch(BATCH_ROWS, 100 + number * batches + each), headers)
        response = web.getresponse()
        assert (response.status, response.read()) == (200, b'{"rows":%d}' % BATCH_ROWS)

    def all_done() -> bool:
        time.sleep(0.3)
        with site.read() as reader:
            shadow = reader.notes("trial").get((SLOT, "shadow"), {})
            read = shadow.get("candidate") == identity and shadow["evidence"]["samples"] >= 0.999 * batches * BATCH_ROWS
            return read and shadow["status"] == "pass" and (SLOT, "RECEIVED") not in reader.counts()

    until(all_done, 600, lambda: site.show(identity))
    site.call("/approve", candidate=identity, reason="the soak")
    if number % 5 == 1:
        site.call("/rollback", slot=SLOT, to=None, reason="the soak")
        site.call("/resume", slot=SLOT, reason="the soak")
    for name in names:
        (site.inbox / name).unlink()


def reading(site: Site, web: http.client.HTTPConnection) -> dict[str, float]:
    web.close()
    web.request("GET", "/metrics")
    lines = web.getresponse().read().splitlines()
    daemon = psutil.Process(site.process.pid)
    workers = daemon.children(recursive=True)
    return {
        "daemon MB": daemon.memory_info().rss / 1e6,
        "workers MB": sum(each.memory_info().rss for each in workers) / 1e6,
        "descriptors": sum(each.num_fds() for each in (daemon, *workers)),
        "threads": sum(each.num_threads() for each in (daemon, *workers)),
        "series": sum(not line.startswith(b"#") for line in lines),
        "traffic MB": sum(path.stat().st_size for path in site.state.traffic.rglob("*.log")) / 1e6,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=10_000_000)
    given, readings = parser.parse_args(), []
    slot = {"looks": {"budget": given.candidates + 1}}
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), slot).start() as site:
        token = site.call("/enroll", slot=SLOT, name="rig", url=None)["token"]
        print(f"{'candidates':>12}{'rows':>12}", *(f"{name:>12}" for name in ALLOWED))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", site.port)) as web:
            for number in range(ROUNDS):
                one_round(site, web, token, number, given.candidates // ROUNDS, given.rows // ROUNDS)
                readings.append(reading(site, web))
                done = (f"{total // ROUNDS * (number + 1):>12,}" for total in (given.candidates, given.rows))
                print("".join(done), *(f"{value:>12.0f}" for value in readings[-1].values()), flush=True)
        audited = site.run("audit")
        print(audited.stdout.strip(), f"alerts: {site.alerts() or 'none'}", sep="\n")
    early, late = readings[ROUNDS // 4 : ROUNDS // 2], readings[-ROUNDS // 4 :]
    rises = {name: max(each[name] for each in late) - max(each[name] for each in early) for name in ALLOWED}
    for name, rise in rises.items():
        print(f"{name}: {rise:+.1f}, and {ALLOWED[name]} is allowed")
    return int(bool(audited.returncode) or any(rise > ALLOWED[name] for name, rise in rises.items()))


if __name__ == "__main__":
    sys.exit(main())
