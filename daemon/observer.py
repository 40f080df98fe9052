"""Runs the live judges over the traffic log, in one worker process.

A checkpoint holds a judge together with its place in the log, so after a restart no batch counts twice. Checkpoints
are pickles: they lie where only the service writes, and one made by other code than this is not read.
"""

import hashlib
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.controller import traffic
from interlock.controller.distance import TrainingDistance
from interlock.controller.durable import write_atomically
from interlock.controller.routing import DualGate
from interlock.controller.runner import Model, ModelError
from interlock.daemon.state import StateFolder
from interlock.daemon.traffic import FEED, SEGMENT_BYTES, TrafficLog, is_unfinished
from interlock.daemon.watch import Watch, Watched
from interlock.gates import live
from interlock.gates.live.bench import Bench, Pilot
from interlock.gates.live.canary import CanaryJudge
from interlock.gates.live.judge import Judge
from interlock.gates.live.shadow import ShadowJudge
from interlock.gates.live.training import Training
from interlock.gates.live.watch import WatchJudge
from interlock.gates.result import Check, GateResult

JUDGES: dict[str, Callable[[Bench], Judge]] = {"shadow": ShadowJudge, "canary": CanaryJudge, "watch": WatchJudge}
SECONDS_PER_CALL = 0.5
CHECKPOINT_SECONDS = 30.0
FEED_PATIENCE = 60.0
FORGET_AFTER = 600.0  # a trial that is no longer asked about has ended; if not, its checkpoint has it
# Rows taken at once, for a model that runs in batches and for one that runs a row at a time.
ROWS_AT_ONCE, SINGLE_ROWS_AT_ONCE = 8192, 512


@dataclass
class _Sitting:
    """The judge has taken the log up to `position`, and `row` rows of the batch that lies there."""

    key: str
    judge: Judge
    position: int
    saved_position: int
    saved_at: float
    saved_size: int = 0
    row: int = 0
    asked_at: float = 0.0
    feed_due: float = 0.0  # until then, more of a recorded table is expected


class Observer:
    def __init__(self, state_folder: Path, seconds_per_call: float = SECONDS_PER_CALL) -> None:
        self._state = StateFolder(state_folder)
        self._log = TrafficLog(self._state.traffic)
        self._seconds_per_call = seconds_per_call
        self._sittings: dict[tuple[str, str], _Sitting] = {}

    def observe(self, watch: Watch, progress: Callable[[str], None] = lambda _: None) -> GateResult:
        """Reads on for about `seconds_per_call`. While traffic is left unread, nothing passes.

        The evidence has `behind`, and `keep_from`: the position before which this judge no longer needs the log.
        """
        started, seat = time.monotonic(), (watch.slot.name, watch.kind)
        # Taken out while it works: after an error halfway through a batch, the checkpoint is used instead.
        sitting = self._sittings.pop(seat, None)
        if sitting is None or sitting.key != watch.key:
            sitting = self._begin(watch)
        progress(watch.kind)
        behind = self._read_on(watch, sitting, time.monotonic() + self._seconds_per_call)
        result = sitting.judge.result(watch.now)
        self._checkpoint(watch, sitting)
        sitting.asked_at = watch.now
        current = {key: each for key, each in self._sittings.items() if watch.now - each.asked_at < FORGET_AFTER}
        self._sittings = current | {seat: sitting}
        if (behind or watch.now < sitting.feed_due) and result.status == "pass":
            unread = Check.unjudged(f"{watch.kind}.behind", "some of the traffic has not been read yet")
            result = replace(result, status="blocked", checks=[*result.checks, unread])
        evidence = {**result.evidence, "behind": behind, "keep_from": sitting.saved_position}
        return replace(result, evidence=evidence, seconds=time.monotonic() - started)

    def _begin(self, watch: Watch) -> _Sitting:
        bench = _bench(watch, self._state)
        with suppress(FileNotFoundError):
            seal, _, content = self._path(watch).read_bytes().partition(b"\n")
            if seal == _seal(watch, content):
                sitting: _Sitting = pickle.loads(content)
                sitting.judge.bench, sitting.saved_position = bench, sitting.position
                return sitting
        return _Sitting(watch.key, JUDGES[watch.kind](bench), watch.position, watch.position, watch.now)

    def _read_on(self, watch: Watch, sitting: _Sitting, deadline: float) -> bool:
        bench, worked = sitting.judge.bench, False
        bindings = [pilot.model.binding for pilot in (bench.pilot, bench.incumbent) if pilot]
        size = SINGLE_ROWS_AT_ONCE if any(each.state or each.single_row for each in bindings) else ROWS_AT_ONCE
        for entry in self._log.read(watch.slot.name, sitting.position):
            with suppress(traffic.BadTraffic):  # it was posted before the slot's columns changed
                batch = traffic.decode(entry.body, entry.content_type, watch.slot.signature)
                if entry.controller == FEED:
                    sitting.feed_due = entry.received + FEED_PATIENCE if is_unfinished(batch) else 0.0
                while sitting.row < len(batch):
                    if worked and time.monotonic() > deadline:
                        return True
                    part = batch.take(slice(sitting.row, sitting.row + size))
                    sitting.judge.add(entry.controller, part, entry.received, recorded=entry.controller == FEED)
                    sitting.row, worked = sitting.row + size, True
            sitting.position, sitting.row = entry.end, 0
        return False

    def _checkpoint(self, watch: Watch, sitting: _Sitting) -> None:
        """Never writes more than the traffic itself did, so that a quiet slot does not wear out a flash disk."""
        unsaved, waited = sitting.position - sitting.saved_position, abs(watch.now - sitting.saved_at)
        if unsaved >= 64 * SEGMENT_BYTES or (unsaved > sitting.saved_size and waited >= CHECKPOINT_SECONDS):
            sitting.saved_at = watch.now
            content, path = pickle.dumps(sitting, pickle.HIGHEST_PROTOCOL), self._path(watch)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, _seal(watch, content) + b"\n" + content)
            sitting.saved_position, sitting.saved_size = sitting.position, len(content)

    def _path(self, watch: Watch) -> Path:
        return self._state.root / "sealed" / "observer" / f"{watch.slot.name}.{watch.kind}"


def _bench(watch: Watch, state: StateFolder) -> Bench:
    data, slot = Dataset(watch.slot), watch.slot

    def pilot(watched: Watched) -> Pilot:
        model = Model(state.store.get(watched.onnx), watched.binding)
        distance = TrainingDistance.from_json(watched.distance) if watched.distance else None
        if distance is None and slot.routing.risk and (table := data.training(watched.train)):
            distance = table.distance
        signature = slot.signature.narrowed(watched.regime)
        gate = DualGate(signature, slot.routing.settings, watched.binding, watched.abstention, distance)
        return Pilot(watched.id, model, gate)

    try:
        table = data.training(watch.model.train)
        incumbent = pilot(watch.incumbent) if watch.incumbent else None
        # The watch grants nothing and never ends, so it is spared the memory of a search tree.
        training = Training.of(table, search=watch.kind != "watch") if table else None
        return Bench(slot, pilot(watch.model), incumbent, training, watch.since)
    except (OSError, ModelError, BadCandidate) as error:
        raise BadEnvironment(f"{watch.kind} cannot load what passed the gates: {error}") from None


def _seal(watch: Watch, content: bytes) -> bytes:
    digest = hashlib.sha256(f"{_code()} {watch.key}\n".encode())
    digest.update(content)
    return digest.hexdigest().encode()


@cache
def _code() -> str:
    sources = [Path(__file__), *sorted(Path(live.__file__).parent.glob("*.py"))]
    return f"{np.__version__} {hashlib.sha256(b''.join(path.read_bytes() for path in sources)).hexdigest()}"
