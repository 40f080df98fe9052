"""Each of the daemon's paths meets a kill, a power cut, a full disk and an I/O error at every write, sync and rename.

The service, its requests and the gates are the real ones. They run in one process, without the loops and sockets.
"""

import asyncio
import contextlib
import errno
import io
import itertools
import json
import sqlite3
import tempfile
from pathlib import Path

import faulty_disk
import pytest
from faulty_disk import KILL, Disk, lay, needs_x86
from sites import SLOT, Site, batch, model

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.releases import published_release, published_roots
from interlock.controller import traffic
from interlock.daemon import jobs, promotion
from interlock.daemon.audit import audit
from interlock.daemon.configuration import Configuration
from interlock.daemon.control import Request
from interlock.daemon.lifecycle import State
from interlock.daemon.requests import Requests
from interlock.daemon.service import Service
from interlock.gates.result import Check, Findings, GateResult

pytestmark = needs_x86

DISK_ERRORS = (OSError, sqlite3.OperationalError, BadEnvironment)
FIRST, SECOND = model(bias=0.1), model()
BATCHES = [batch(50, seed) for seed in (3, 4)]


async def ask(service, path, body=None, **fields):
    content = io.BytesIO(body or json.dumps(fields).encode())
    return await Requests(service)(Request(path, traffic.BINARY, content, "operator"))


def state_of(service, name):
    return next((each.state for each in service.ledger.candidates(*State) if each.name == name), None)


async def start(service):
    service.settle(SLOT)


async def take_in(service):
    await service._take_in()


async def submit(service):
    files = {"candidate.onnx": await ask(service, "/files", SECOND)}
    await ask(service, "/submit", slot=SLOT, name="second", files=files)


async def judge(service):
    async def in_this_process(job, on_progress, open_look):
        with tempfile.TemporaryDirectory(dir=service.state.scratch, ignore_cleanup_errors=True) as scratch:
            site = {"state": str(service.state.root), "scratch": scratch, "private": [], "dask": None, "processes": 1}
            return json.loads(json.dumps(jobs.perform(job | site, on_progress, open_look)))

    service.judges.run = in_this_process
    service.judges.try_again()
    service.judges.dispatch()
    while service.judges.busy:
        await asyncio.sleep(0)
    service.settle(SLOT)


def feed(number):
    return lambda service: ask(service, f"/slots/{SLOT}/traffic", BATCHES[number])


def fed(number):
    return lambda service: BATCHES[number] in [entry.body for entry in service.registry.traffic.read(SLOT, 0)]


def trial(name, candidate, passed):
    async def end(service):
        if (found := service.ledger.find(candidate)).state is not State.QUARANTINE:
            findings = Findings([Check(f"{name}.case", passed, "as the test says")], {"rollback": not passed})
            promotion.record_trial(service.registry, found, GateResult.of(name, findings))
        service.settle(SLOT)

    return end


def command(path, **fields):
    """As an operator would: a command is given again unless the answer says that it is recorded."""

    async def give(service):
        before = service.ledger.head()
        service.trials.has_read = lambda *_: True  # no loop reads traffic here; `trial` gives the results
        try:
            if not any(record.body.get("reason", "").endswith(str(fields)) for record in service.ledger.records()):
                await ask(service, path, reason=str(fields), **fields)
        except DISK_ERRORS as error:
            assert ("is recorded" in str(error)) == (service.ledger.head() != before), error
            raise
        service.settle(SLOT)

    return give


async def tighten(service):
    slot_file = service.site.slot_files()[0]
    slot_file.write_text(slot_file.read_text().replace("- 40\n", "- 39\n"))
    await service.reload()
    service.settle(SLOT)


def is_in(name, state):
    return lambda service: state_of(service, name) is state


def limit(service):
    return service.publisher.repository(SLOT).published().signature.outputs[0].limits[1]


# Each step, and what is true once it has been acknowledged. A step starts from the state that the one before left.
STEPS = {
    "first start": (start, lambda service: limit(service) == 40),
    "intake": (take_in, is_in("first.onnx", State.RECEIVED)),
    "first verdict": (judge, is_in("first.onnx", State.SHADOW)),
    "first batch": (feed(0), fed(0)),
    "first shadow": (trial("shadow", "first.onnx", True), lambda service: service.ledger.find("first.onnx").trials),
    "first approval": (command("/approve", candidate="first.onnx"), is_in("first.onnx", State.PROMOTED)),
    "submission": (submit, is_in("second", State.RECEIVED)),
    "verdict": (judge, is_in("second", State.SHADOW)),
    "batch": (feed(1), lambda service: fed(0)(service) and fed(1)(service)),
    "shadow": (trial("shadow", "second", True), lambda service: service.ledger.find("second").cleared("shadow")),
    "approval": (command("/approve", candidate="second"), is_in("second", State.PROMOTED)),
    "new limits": (tighten, lambda service: limit(service) == 39),
    "automatic rollback": (trial("watch", "second", False), is_in("first.onnx", State.PROMOTED)),
    "rollback": (command("/rollback", slot=SLOT, to=None), is_in("first.onnx", State.QUARANTINE)),
}
REPEATED = ("first verdict", "first shadow", "first approval")  # the same paths come again, with an incumbent


class History:
    """The state before each step, when nothing has failed."""

    def __init__(self, folder):
        self.site = Site(folder, state="disk/state", settle=0, retry=1e-6)
        self.disk, self.state = folder / "disk", Configuration(self.site.config).site.state
        self.disk.mkdir()
        self.site.drop("first.onnx", FIRST)
        self.before, self.quarantined, self.head = {}, {}, (0, "")
        for name, (step, _) in STEPS.items():
            self.before[name] = (Disk(self.disk).as_it_is(), self.site.slot_file.read_text(), self.head)
            self.serve(step)
            self.head, self.quarantined[name] = self.serve(_summary)

    def serve(self, step):
        async def run():
            service = Service(Configuration(self.site.config))
            try:
                return await step(service)
            finally:
                await service.close()

        return asyncio.run(run())

    def rewind(self, name):
        image, slot, _ = self.before[name]
        lay(image, self.disk)
        self.site.slot_file.write_text(slot)
        return Disk(self.disk)

    def work(self, name):
        """The step, and again once the disk is mended. The process then dies, with no time to close anything."""
        step, done = STEPS[name]

        async def run():
            service = None if name == "first start" else Service(Configuration(self.site.config))
            acknowledged = False
            faulty_disk.begin()
            with contextlib.suppress(*DISK_ERRORS):
                await step(service := service or Service(Configuration(self.site.config)))
                acknowledged = True
            faulty_disk.mend()
            if service is None:  # a start that fails ends its process, which frees the lock
                (self.state / "lock").unlink(missing_ok=True)
            service = service or Service(Configuration(self.site.config))
            if not (acknowledged and done(service)) or service.notes.get("alert"):
                await step(service)
            service.settle(SLOT)
            assert done(service), service.notes.get("alert")
            assert not [key for _, key in service.notes.get("alert") if key.startswith("bug")]

        return lambda: asyncio.run(run())

    def check(self, name, image, acknowledged):
        lay(image, self.disk)
        releases = self.state / "releases"
        offered = published_release(releases, SLOT, published_roots(releases, SLOT))
        assert offered or (name == "first start" and not acknowledged)

        async def recovered(service):
            ledger, (seq, digest) = service.ledger, self.before[name][2]
            assert audit(service.state, service.keys_folder).problems == []
            assert seq == 0 or next(ledger.records(after=seq - 1)).hash == digest
            assert not ledger.slot(SLOT).held
            assert (await _summary(service))[1] <= self.quarantined[name]
            release = service.publisher.repository(SLOT).published()
            assert release.signature == service.registry.slots[SLOT].slot.signature
            assert (release.model and release.model.id) == ledger.slot(SLOT).live
            for entry in (each.model for each in (offered, release) if each and each.model):
                assert entry.files[0] == ledger.find(entry.id).passed["model"]["onnx"]
                assert ledger.find(entry.id).state in (State.PROMOTED, State.RETIRED, State.QUARANTINE)
            looks = {record.body["model"] for record in ledger.records() if record.kind == "look"}
            assert {path.name.partition(".")[0] for path in service.state.looks.glob("*.npy")} <= looks
            if not acknowledged and name == "automatic rollback":  # the watch gives the same reading again
                await STEPS[name][0](service)
            assert STEPS[name][1](service) or not (acknowledged or name == "automatic rollback")

        self.serve(recovered)


async def _summary(service):
    return service.ledger.head(), {each.name for each in service.ledger.candidates(State.QUARANTINE)}


@pytest.fixture(scope="module")
def history():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield History(Path(folder))


def steps(*quick):
    names = [name for name in STEPS if name not in REPEATED]
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]


@pytest.mark.parametrize("name", steps("submission", "batch", "rollback"))
def test_a_restart_recovers_from_a_kill_or_a_power_cut_at_any_call(history, name, record_property):
    disk, images = history.rewind(name), set()
    disk.run(history.work(name), at_each_call=lambda: images.update([disk.as_it_is(), *disk.after_power_cuts()]))
    for image in disk.after_power_cuts():
        history.check(name, image, acknowledged=True)
    for image in images:
        history.check(name, image, acknowledged=False)
    assert len(images) > 2
    record_property("cases", len(images))


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EIO, KILL], ids=["ENOSPC", "EIO", "kill"])
@pytest.mark.parametrize("name", steps("batch", "first batch"))
def test_the_step_gets_through_after_a_fault_at_any_call_and_then_survives_a_power_cut(
    history, name, fault, record_property
):
    for nth in itertools.count():
        disk = history.rewind(name)
        if not disk.run(history.work(name), nth, fault):
            break
        if fault == KILL:
            disk.run(history.work(name))
        history.check(name, disk.after_power_cuts()[0], acknowledged=True)
    assert nth > 2
    record_property("cases", nth)
