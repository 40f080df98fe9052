"""How long a rollback takes to reach a fleet on loopback, in polling periods.

    python benchmarks/fleet.py [--controllers 500] [--poll 2] [--rate 50]

Each simulated controller has its own token and connection, and makes a real one's requests: a poll and a report each
period, and a batch of traffic each second. It checks the release's hash, but no signature, and loads no model: a real
fleet does that on its own processors. One real controller runs beside them. The clock starts before `rollback` is
asked for, and stops when the daemon has heard from every controller that it has switched.
"""

import argparse
import asyncio
import hashlib
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from interlock.controller import Controller
from interlock.controller.traffic import BINARY, JSON, Batch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from sites import SLOT, Site, model, plant


class Simulated:
    def __init__(self, port: int, token: str, seed: int) -> None:
        self.port, self.token, self.seed = port, token, seed
        self.report: dict[str, Any] = {"model": ""}
        self.switched = 0.0

    async def connect(self) -> Any:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)

        async def ask(path: str, body: bytes = b"", form: str = JSON, status: tuple[int, ...] = (200, 204)) -> bytes:
            headers = f"Host: localhost\r\nAuthorization: Bearer {self.token}\r\nContent-Type: {form}\r\n"
            line = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\n"
            writer.write(f"{line}{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            assert int(head[9:12]) in status, (path, head)
            length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
            return await reader.readexactly(int(length or 0))

        return ask

    async def poll(self, period: float) -> None:
        ask, base, known = await self.connect(), f"/releases/{SLOT}", b""

        async def follow(parent: bytes, role: str) -> bytes:
            return await ask(f"{base}/metadata/{json.loads(parent)['signed']['meta'][role]['version']}.{role}")

        while True:
            due = time.monotonic() + period
            if (timestamp := await ask(f"{base}/metadata/timestamp.json")) != known:
                await ask(f"{base}/metadata/2.root.json", status=(404,))
                targets = json.loads(await follow(await follow(timestamp, "snapshot.json"), "targets.json"))
                digest = targets["signed"]["targets"]["release.json"]["hashes"]["sha256"]
                content = await ask(f"{base}/targets/{digest}.release.json")
                assert hashlib.sha256(content).hexdigest() == digest
                release, known, self.switched = json.loads(content), timestamp, time.monotonic()
                self.report = {"serial": release["serial"], "model": release["model"]["id"], "in_step": True}
            await ask(f"/api/v1/slots/{SLOT}/report", json.dumps(self.report).encode())
            await asyncio.sleep(due - time.monotonic())

    async def send(self, rate: int) -> None:
        ask, step = await self.connect(), np.arange(rate)
        while rate:
            due = time.monotonic() + 1
            x, y = plant(rate, [self.seed, int(step[0])])
            batch = Batch("run", step, x, y[:, None], model=self.report["model"], measured=y[:, None])
            await ask(f"/api/v1/slots/{SLOT}/traffic", batch.encode(), BINARY)
            step += rate
            await asyncio.sleep(due - time.monotonic())


async def roll_back(site: Site, fleet: list[Simulated], given: argparse.Namespace, target: str) -> list[float]:
    async def all_follow() -> None:
        while await asyncio.to_thread(site.call, "/behind", slot=SLOT):
            await asyncio.sleep(0.1)

    async with asyncio.TaskGroup() as group, asyncio.timeout(120):
        tasks = []
        for each in fleet:
            tasks += [group.create_task(each.poll(given.poll)), group.create_task(each.send(given.rate))]
            await asyncio.sleep(given.poll / len(fleet))
        await all_follow()
        await asyncio.sleep(given.poll)
        started = time.monotonic()
        await asyncio.to_thread(site.call, "/rollback", slot=SLOT, to=None, reason="a benchmark")
        await all_follow()
        heard = time.monotonic() - started
        for task in tasks:
            task.cancel()
    assert all(each.report["model"] == target for each in fleet)
    return [*np.quantile([each.switched - started for each in fleet], [0.5, 1]), heard]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--controllers", type=int, default=500)
    parser.add_argument("--poll", type=float, default=2.0, help="Seconds.")
    parser.add_argument("--rate", type=int, default=50, help="Steps a second that each reports; 0 for no traffic.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)).start() as site:
        first = site.promote("first.onnx", model())
        site.promote("second.onnx", model(top=39))
        tokens = [site.call("/enroll", slot=SLOT, name=f"c{at}", url=None)["token"] for at in range(given.controllers)]
        fleet = [Simulated(site.port, token, seed) for seed, token in enumerate(tokens)]
        assert site.run("enroll", SLOT, "real", "--out", Path(folder, "real")).returncode == 0
        with Controller.from_config(Path(folder, "real", "controller.yaml"), lambda x: [0.0]) as real:
            times = asyncio.run(roll_back(site, fleet, given, first))
            assert real.model == first
    print("| controllers | steps/s each | median saw it | last saw it | daemon had heard from all |")
    print("|---|---|---|---|---|")
    cells = [f"{seconds:.2f} s ({seconds / given.poll:.2f} periods)" for seconds in times]
    print(f"| {given.controllers} | {given.rate} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
