"""Decides VNN-LIB properties, over the real numbers, with the engine of the envelope gate."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from interlock.artifacts.errors import BadConfig
from interlock.controller.runner import open_session
from interlock.gates.prover import attack
from interlock.gates.prover.intervals import propagate
from interlock.gates.prover.kernel_cache import load_kernel
from interlock.gates.prover.lowering import Lowered, input_shapes, lower
from interlock.gates.prover.program import Atom, Clause, Program, Reals, Unsupported
from interlock.gates.prover.search import Search
from interlock.gates.prover.vnnlib import Condition, Property, Region

# Regions take turns, starting with this many steps each.
_FIRST_STEPS = 2_000


@dataclass(frozen=True)
class Verdict:
    """`reason` says why the result is unknown."""

    result: Literal["holds", "violated", "unknown"]
    counterexample: list[float] | None = None
    reason: str = ""


class Network:
    """An ONNX file. X and Y count through its inputs and its outputs, flattened, in the file's order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._model = onnx.load(path, format="protobuf")
            self._session = open_session(self._model.SerializeToString())
        except OSError:
            raise
        except Exception as error:  # The errors of protobuf and onnx share no base class.
            raise BadConfig(
                f"{path}: this is not an ONNX model that can be run (unpack it if it is compressed): {error}"
            ) from None
        self._shapes = input_shapes(self._model)
        types = {value.name: value.type.tensor_type.elem_type for value in self._model.graph.input}
        if any(types[name] not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE) for name in self._shapes):
            raise BadConfig(f"{path}: the inputs must be float32 or float64")
        self._dtypes = [onnx.helper.tensor_dtype_to_np_dtype(types[name]) for name in self._shapes]
        self._stops = np.cumsum([0, *(np.prod(shape, dtype=np.int64) for shape in self._shapes.values())])
        self.inputs = int(self._stops[-1])
        self.outputs = len(self.run(np.zeros(self.inputs)))

    @cached_property
    def lowered(self) -> Lowered:
        return lower(self._model, self._shapes, [value.name for value in self._model.graph.output], machine=False)

    def run(self, point: Reals) -> Reals:
        parts = zip(self._shapes.items(), self._dtypes, np.split(point, self._stops[1:-1]), strict=False)
        feed = {name: part.astype(dtype).reshape(shape) for (name, shape), dtype, part in parts}
        try:
            return np.concatenate([np.ravel(part) for part in self._session.run(None, feed)], dtype=np.float64)
        except Exception as error:
            raise BadConfig(f"{self.path}: ONNX Runtime cannot run this on one row: {error}") from None


def verify(network: Network, claim: Property, seconds: float, threads: int = 1) -> Verdict:
    load_kernel()
    deadline = time.monotonic() + seconds
    if claim.inputs != network.inputs or claim.outputs > network.outputs:
        raise BadConfig(
            f"{network.path} has {network.inputs} inputs and {network.outputs} outputs, "
            f"and the property declares {claim.inputs} and {claim.outputs}"
        )
    try:
        pending: Iterable[_Hunt] = (_Hunt(network, region) for region in claim.regions)
        steps, reason = _FIRST_STEPS, ""
        while pending:
            unfinished = []
            for hunt in pending:
                if time.monotonic() >= deadline:
                    return Verdict("unknown", reason=reason or "the time limit was reached")
                hunt.go_on(steps, deadline, threads)
                if hunt.counterexample is not None:
                    return Verdict("violated", hunt.counterexample.tolist())
                reason = reason or hunt.obstacle
                unfinished += [] if hunt.ended else [hunt]
            pending, steps = unfinished, steps * 4
    except Unsupported as error:
        return Verdict("unknown", reason=str(error))
    return Verdict("unknown", reason=reason) if reason else Verdict("holds")


class _Hunt:
    """The search for a violation in one region."""

    def __init__(self, network: Network, region: Region) -> None:
        self.counterexample: Reals | None = None
        self._network, self._region = network, region
        self._program, clauses = _clauses(network.lowered, region)
        self._clauses = clauses
        self._bounds = propagate(self._program, region.low, region.high)
        self._open = [clause for clause in clauses if not self._bounds.exclude(clause)]
        self._search: Search | None = None

    @property
    def ended(self) -> bool:
        return not self._open or (self._search is not None and self._search.ended)

    @property
    def obstacle(self) -> str:
        if self._search is None or self._search.stuck_at is None:
            return ""
        if self._search.stuck_at < 0:
            return "the property is met, or missed, by less than rounding error"
        node = self._program.node_of(self._search.stuck_at)
        return f"{node and node.label} may be undefined"

    def go_on(self, steps: float, deadline: float, threads: int) -> None:
        if not self._open:
            return
        if self._search is None:
            none = np.zeros(0, dtype=np.int64)
            self._search = Search(self._program, self._bounds, self._open, none, False, self._confirm)
        self._search.run(steps, deadline, threads)

    def _confirm(self, point: Reals) -> bool:
        """A violation must be real, and ONNX Runtime must show it too."""
        low, high = self._region.low, self._region.high
        single = np.clip(point, low, high).astype(np.float32)
        inward = np.nextafter(single, np.where(single < low, np.float32(np.inf), np.float32(-np.inf)))
        single = np.where(((single < low) | (single > high)) & (inward >= low) & (inward <= high), inward, single)
        # A range may be too narrow to hold any float32. The runtime is then given the nearest.
        point = np.clip(single.astype(np.float64), low, high)
        seen = {"X": point, "Y": self._network.run(point)}
        met = [all(_meets(condition, seen) for condition in case) for case in self._region.cases]
        if any(met):
            values = attack.evaluate(self._program, point[None])
            if any(
                attack.margin(clause, values)[0] <= 0 for clause, shown in zip(self._clauses, met, strict=True) if shown
            ):
                self.counterexample = point
        return self.counterexample is not None


def _meets(condition: Condition, seen: dict[str, Reals]) -> bool:
    left = sum(weight * seen[side][index] for (side, index), weight in condition.terms)
    return bool(left < condition.bound if condition.strict else left <= condition.bound)


def _clauses(lowered: Lowered, region: Region) -> tuple[Program, list[Clause]]:
    """One clause per case."""
    program, outputs = lowered.program, np.concatenate(list(lowered.outputs.values()))

    def variable(side: str, index: int) -> int:
        return index if side == "X" else int(outputs[index])

    conditions = dict.fromkeys(condition for case in region.cases for condition in case)
    lone = {c for c in conditions if len(c.terms) == 1 and abs(c.terms[0][1]) == 1}
    sums = [condition for condition in conditions if condition not in lone]
    program, totals = program.with_sums([[(variable(*name), weight) for name, weight in c.terms] for c in sums])
    sides = {c: (variable(*c.terms[0][0]), c.terms[0][1]) for c in lone}
    sides.update((condition, (total, 1.0)) for condition, total in zip(sums, totals, strict=True))
    atoms = {c: Atom(*sides[c], float(np.nextafter(c.bound, -np.inf)) if c.strict else c.bound) for c in conditions}
    return program, [tuple(atoms[condition] for condition in case) for case in region.cases]
