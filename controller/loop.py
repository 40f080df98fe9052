"""The part of a controller that runs in the application's own thread. It touches no network, disk or lock."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, Literal, NamedTuple

import numpy as np

from interlock.controller.config import Config
from interlock.controller.engine import Engine
from interlock.controller.outbox import Journal, Outbox
from interlock.controller.release import Entry, Release
from interlock.controller.routing import ADMITTED, FALLBACK_ERROR, MALFORMED_INPUT, MODEL_ERROR, NO_MODEL

Signals = Mapping[str, float] | None
Measured = float | str | Sequence[float] | Mapping[str, Any] | None

_NAN = math.nan
_UNUSUAL = frozenset((str, bytes, np.ma.MaskedArray))


class Decision(NamedTuple):
    """`command` has one number for each output; a classifier's is the index of its class.

    `reason` is "admitted", or why the fallback acted. `model` is the id of the loaded model, whether or not it acted.
    """

    command: Any
    source: Literal["model", "fallback"]
    reason: str
    step: int
    model: str


class Lane:
    """One model, or none, under one release. It is built in the background, so that a swap is one assignment."""

    def __init__(
        self, config: Config, release: Release | None = None, entry: Entry | None = None, engine: Engine | None = None
    ) -> None:
        self.entry, self.engine = entry, engine
        self.model = entry.id if entry else ""
        self.recurrent = engine is not None and engine.state is not None
        signature = release.signature if release and not config.mismatch(release.signature) else None
        self.input_names = signature.input_names if signature else ()
        self.output_names = signature.output_names if signature else ()
        self.signal_names = release.routing.signals if release else ()
        self.classes = signature.outputs[0].classes if signature else ()
        self.classifies = (signature.task if signature else config.task) == "classification"
        self.inputs = len(signature.inputs if signature else config.inputs or ())
        outputs = len(signature.outputs if signature else config.outputs or ())
        if engine is None:
            width = self.inputs + len(self.signal_names)
            parts = {"x": slice(0, self.inputs), "signals": slice(self.inputs, width)}
            parts["value"] = slice(width, width + outputs)
            self.row = np.full(width + 2 * outputs, np.nan, dtype=np.float32)
        else:
            parts, self.row = engine.gate.gate.parts, engine.gate.record
        self.view = self.row.data
        parts = parts | {"acted": slice(len(self.row) - outputs, len(self.row))}
        self.x, self.signals, self.value, self.acted = (
            self.row[parts[name]] for name in ("x", "signals", "value", "acted")
        )
        # Before the first release, the columns in controller.yaml are enough to record by.
        recorded = config.url and self.inputs and outputs and (signature or not release)
        self.journal = Journal.of(self.model, self.signal_names, parts, config.buffer) if recorded else None

    def read(self, x: Any) -> bool:
        """Takes a row's less usual forms: by name, nested, masked, or a lone number. False if it is none of them."""
        try:
            cells = [x[name] for name in self.input_names] if isinstance(x, Mapping) else x
            if isinstance(cells, np.ma.MaskedArray):
                cells = np.ma.filled(cells.astype(np.float64), np.nan)
            if not isinstance(cells, str):
                with np.errstate(over="ignore"):
                    self.x[...] = np.asarray(cells, dtype=np.float32).squeeze().reshape(self.inputs)
                return np.squeeze(cells).ndim <= 1
        except Exception:
            pass
        self.x[...] = np.nan
        return False

    def read_signals(self, signals: Signals) -> None:
        try:
            self.signals[...] = [signals.get(name) for name in self.signal_names] if signals else np.nan
        except Exception:
            self.signals[...] = np.nan


class Loop:
    """`offered` is written in the background. The next step takes it up."""

    def __init__(self, fallback: Callable[[Any], Any], outbox: Outbox, lane: Lane) -> None:
        self.offered = self.lane = lane
        self.steps = self.dropped_steps = self.dropped_outcomes = 0
        self.rejections: Counter[str] = Counter()
        self.error = ""
        self._fallback, self._outbox = fallback, outbox
        self._streak, self._start = 0, True
        self._command: Any = None
        self._take_up()

    def step(self, x: Any, signals: Signals = None) -> Decision:
        """Decides one step, and never raises. `x` is one row in the slot's order, or a mapping by name.

        `signals` gives the slot's `routing.signals` by name. Call it from one thread at a time.
        """
        lane = self.lane
        if lane is not self.offered:
            lane = self._take_up()
        step = self.steps
        self.steps = step + 1
        if lane.signal_names:
            lane.read_signals(signals)
        try:
            if usual := len(x) == lane.inputs and type(x) not in _UNUSUAL:
                lane.x[...] = x
        except Exception:
            usual = False
        engine = lane.engine
        if not (usual or lane.read(x)) or engine is None:
            return self._fall_back(lane, x, step, NO_MODEL if engine is None else MALFORMED_INPUT)

        started = perf_counter()
        try:
            gate = engine.gate
            if reason := gate.before():
                # A recurrent model still sees every finite input, or its memory would have holes.
                if engine.state is not None and np.isfinite(lane.x).all() and np.isfinite(engine.state).all():
                    engine.run()
                    engine.advance()
                seconds = _NAN
            else:
                engine.run()
                reason = gate.after(self._streak)
                if lane.recurrent:
                    engine.advance()
                seconds = perf_counter() - started
        except Exception as error:
            reason, seconds, self.error = MODEL_ERROR, _NAN, f"the model failed at step {step}: {error}"
        if reason is not ADMITTED:
            return self._fall_back(lane, x, step, reason, seconds)

        self._streak += 1
        self._command = command = int(lane.value[0]) if lane.classifies else lane.value.copy()
        if lane.journal is not None and not lane.journal.steps.put(lane.view, step, seconds, _NAN, True, self._start):
            self.dropped_steps += 1
        self._start = False
        return tuple.__new__(Decision, (command, "model", ADMITTED, step, lane.model))

    def _fall_back(self, lane: Lane, x: Any, step: int, reason: str, seconds: float = _NAN) -> Decision:
        self._streak = 0
        if math.isnan(seconds) or (lane.classifies and reason == "non_finite_output"):
            lane.value[...] = np.nan
        started = perf_counter()
        try:
            given = self._fallback(x)
            spent = perf_counter() - started
            if given is None:
                raise ValueError("it returned None")
            command: Any = np.array(lane.classes.index(given) if isinstance(given, str) else given, np.float64).ravel()
            if not all(map(math.isfinite, command.tolist())):
                raise ValueError(f"it returned {given}")
            if len(lane.acted):
                lane.acted[...] = command.reshape(lane.acted.shape)
            self._command = int(command[0]) if lane.classifies else command
        except Exception as error:
            reason, spent, self.error = FALLBACK_ERROR, _NAN, f"the fallback failed at step {step}: {error!r}"
            lane.acted[...] = np.nan
        self.rejections[reason] += 1
        if lane.journal is not None and not lane.journal.steps.put(lane.view, step, seconds, spent, False, self._start):
            self.dropped_steps += 1
        self._start = False
        return Decision(self._command, "fallback", reason, step, lane.model)

    def outcome(self, decision: Decision, measured: Measured, hazard: bool) -> None:
        """One thread at a time, which need not be the loop's."""
        lane = self.lane
        if lane.journal is None:
            return
        row = np.full(len(lane.acted), np.nan, dtype=np.float32)
        try:
            if isinstance(measured, Mapping):
                if unknown := measured.keys() - set(lane.output_names):
                    raise ValueError(f"{unknown.pop()!r} is not an output")
                cells = [measured.get(name, _NAN) for name in lane.output_names]
                measured = cells[0] if lane.classes else cells
            if measured is not None:
                known = lane.classes.index(measured) if isinstance(measured, str) and lane.classes else measured
                row[...] = np.asarray(known, dtype=np.float32).reshape(len(row))
            if lane.classes and not (np.isnan(row[0]) or row[0] in range(len(lane.classes))):
                raise ValueError(f"{measured!r} is not a class")
        except Exception as error:
            row[...] = np.nan
            self.dropped_outcomes += 1
            self.error = f"an outcome must have one number for each output, or a class: {error}"
            if not hazard:
                return
        ring = lane.journal.outcomes
        # The last of the room is kept for hazards: a canary must not pass because its hazard was dropped.
        if (ring.nearly_full and not hazard) or not ring.put(row.data, decision.step, _NAN, _NAN, bool(hazard), False):
            self.dropped_outcomes += 1

    def reset(self) -> None:
        """Starts an episode: a recurrent model goes back to its initial state."""
        lane = self.lane if self.lane is self.offered else self._take_up()
        if lane.engine is not None:
            lane.engine.reset()
        self._start = True

    def _take_up(self) -> Lane:
        old, new = self.lane, self.offered
        if new.recurrent and old.engine and new.engine and old.engine.model.identity == new.engine.model.identity:
            new.engine.cells["state"][...] = old.engine.cells["state"]
        if new.journal is not None:
            self._outbox.journals.append(new.journal)
        self.lane = new
        return new
