"""A busy daemon is killed at random moments. Nothing acknowledged is lost, and nothing that it started lives on."""

import contextlib
import itertools
import random
import signal
import threading
import time

import psutil
import pytest
from sites import SLOT, Site, batch, model, until

from interlock.artifacts.errors import BadEnvironment, Refused
from interlock.artifacts.releases import published_release, published_roots
from interlock.controller import traffic
from interlock.daemon.audit import audit
from interlock.daemon.lifecycle import State
from interlock.daemon.traffic import TrafficLog

pytestmark = pytest.mark.slow

RUNS, KILLS = 20, 10


def kill(site):
    """Returns the number of processes that the daemon had started, once all are gone."""
    site.process.send_signal(signal.SIGSTOP)
    family = psutil.Process(site.process.pid).children(recursive=True)
    site.stop(signal.SIGKILL)

    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not any(map(alive, family)), 30, lambda: [each.cmdline() for each in family if alive(each)])
    return len(family)


class Users:
    """An author, a controller and an operator, who remember what the daemon told them."""

    def __init__(self, site, seed):
        self.site, self.random, self.numbers = site, random.Random(seed), itertools.count(1000)
        self.submitted, self.batches, self.approved, self.rolled_back = set(), [], set(), set()
        self.failure = None

    def work(self):
        try:
            while True:
                with contextlib.suppress(Refused):
                    self.act()
                time.sleep(0.01)
        except BadEnvironment, ConnectionError:
            return
        except Exception as error:
            self.failure = error

    def act(self):
        site, number = self.site, next(self.numbers)
        with site.read() as reader:
            slot, waiting = reader.slot(SLOT), reader.candidates(State.RECEIVED, State.STAGING)
            seated = reader.candidates(State.SHADOW)
        if len(waiting) < 2:
            content = model(bias=number * 1e-6 + (number % 3 == 0))
            if number % 2:
                site.drop(f"run-{number}.onnx", content)
            self.submitted.add(site.submit(f"run-{number}", {"candidate.onnx": content}))
        if seated and seated[0].cleared("shadow") and not slot.frozen:
            self.approved.add(site.call("/approve", candidate=seated[0].id, reason="a test")["id"])
        elif slot.frozen:
            site.call("/resume", slot=SLOT, reason="a test")
        elif slot.earlier and self.random.random() < 0.1:
            self.rolled_back.add(site.call("/rollback", slot=SLOT, to=None, reason="a test")["from"])
        site.client.post(f"/slots/{SLOT}/traffic", body := batch(600, number), traffic.BINARY)
        self.batches.append(body)


def check(site, users, since):
    assert audit(site.state, site.state.keys).problems == []
    # Each start opens a new segment of the log, and earlier ones go once they have been read.
    assert set(users.batches[since:]) <= {entry.body for entry in TrafficLog(site.state.traffic).read(SLOT, 0)}
    release = published_release(site.state.releases, SLOT, published_roots(site.state.releases, SLOT))
    with site.read() as reader:
        records = list(reader.records())
        promoted = {record.candidate for record in records if record.body.get("to") == State.PROMOTED}
        looks = {record.body["model"] for record in records if record.kind == "look"}
        assert users.submitted <= {each.id for each in reader.candidates(*State)}
        assert users.approved <= promoted
        assert users.rolled_back <= {each.id for each in reader.candidates(State.QUARANTINE)}
        assert {path.name.partition(".")[0] for path in site.state.looks.glob("*.npy")} <= looks
        assert not reader.slot(SLOT).held
        assert not [record for record in records if "the worker" in record.body.get("reason", "")]
        if release.model:
            assert release.model.id in promoted - users.rolled_back
            assert release.model.files[0] == reader.find(release.model.id).passed["model"]["onnx"]


@pytest.mark.parametrize("seed", range(RUNS))
def test_random_kills_lose_nothing(memory_path, seed, record_property):
    moments, family = random.Random(seed), 0
    with Site(memory_path, {"looks": {"budget": 10_000}}) as site:
        users = Users(site, seed)
        for turn in range(KILLS):
            site.start()
            verdicts, batches = len(site.records("verdict")), len(users.batches)
            (thread := threading.Thread(target=users.work)).start()
            if turn % 2:  # workers take a while to start, so half of the kills wait until they are at work
                until(lambda: len(site.records("verdict")) > verdicts, what=site.log.read_text)  # noqa: B023
            time.sleep(moments.uniform(0, 1.5 if turn % 2 else 0.4))
            family += kill(site)
            thread.join()
            assert users.failure is None
            check(site, users, batches)
        said = site.log.read_text()
        assert "Traceback" not in said, said[said.find("Traceback") :][:4000]
        assert users.approved
        assert family
        for name in ("submitted", "batches", "approved", "rolled_back"):
            record_property(name, len(getattr(users, name)))


def test_a_recipe_and_what_it_started_die_with_the_daemon(tmp_path):
    recipe = b"import os, time\nos.fork()\nopen('started', 'w').close()\ntime.sleep(600)"
    manifest = b"{model: model.onnx, recipe: [python, train.py]}"
    with Site(tmp_path, {"gates": {"reproducibility": {"waive": None}}}).start() as site:
        site.submit(
            "sleeper", {"sleeper/model.onnx": model(), "sleeper/train.py": recipe, "sleeper/candidate.yaml": manifest}
        )
        until(lambda: list(site.state.scratch.rglob("started")), what=site.status)
        assert kill(site) >= 5  # the worker, the server that forks, a warden, the recipe and its child
