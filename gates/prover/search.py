"""Branch and bound: closes every part of a box of inputs, or finds a point that the caller confirms.

The kernel works depth first for a short slice, and the boxes that it leaves open wait here, most promising first.
Splitting inputs suits a few of them, and cutting through neurons suits many. In between either can be a hundred times
the faster, so a tree of each kind is grown, and the first to finish decides.

Effort is counted in arithmetic and not in seconds, so with one thread a search always takes the same course.
"""

import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from interlock.gates.prover import attack
from interlock.gates.prover import kernel_layout as k
from interlock.gates.prover.intervals import Bounds
from interlock.gates.prover.kernel_cache import explore
from interlock.gates.prover.program import KINK, MAXIMUM, MINIMUM, Clause, Ids, Linear, Program, Reals

# A step is this many of the kernel's units of effort, each of which is about one vector operation.
EFFORT_PER_STEP = 10_000
_SLICE_STEPS = 200
_STEPS_PER_SLICE = 4
_BOTH_WAYS = range(6, 25)
_SECOND_SHARE = 0.3
_HEAD_START = 2_000
_FIRST_ATTACK_STEPS = 3_000.0
_ATTACK_STARTS = 16
_ATTACK_STEPS = 24
_SAMPLED_CELLS_PER_STEP = 300
_MAX_DRAWS = 2_000
# Past this, the newest boxes go first, which keeps their number from growing.
_MAX_WAITING_BYTES = 2**27


@dataclass
class _Tree:
    """`waiting` is a heap of boxes, and `busy` counts the threads at work on others."""

    code: k.Code
    share: float
    waiting: list[tuple[float, int, Reals]]
    steps: float = 0.0
    busy: int = 0


def _trees(layout: k.Layout) -> list[_Tree]:
    code = layout.code
    trees = [_Tree(code, 1.0, [(0.0, 0, layout.root)])]
    if len(code.free) in _BOTH_WAYS and np.isin(code.kinds, (KINK, MAXIMUM, MINIMUM)).any():
        other = code._replace(few_inputs=not code.few_inputs)
        trees.append(_Tree(other, _SECOND_SHARE, [(0.0, 0, layout.root)], steps=_SECOND_SHARE * _HEAD_START))
    return trees


class Search:
    """For a point of the box in `bounds` that meets one of `clauses`, or makes one of `finite` not finite.

    `confirm` is given likely points, one thread at a time, and ends the search by returning True.
    """

    def __init__(
        self,
        program: Program,
        bounds: Bounds,
        clauses: Sequence[Clause],
        finite: Ids,
        machine: bool,
        confirm: Callable[[Reals], bool],
    ) -> None:
        self.steps = 0.0
        self.boxes = 0
        self.found = False
        # A lower bound on the first clause's margin over the whole box.
        self.least = -np.inf
        # Set once a box could be neither closed nor split: the variable that may not be finite there, or else -1.
        self.stuck_at: int | None = None
        self._layout = k.lay_out(program, bounds, clauses, finite, machine)
        self._confirm = confirm
        self._clauses = [clause for clause in clauses if clause]
        self._program = program
        self._random = np.random.default_rng(0)
        # An attack waits until the proof has had about as much time as the attack will take.
        products = sum(node.sources.size * node.bias.shape[1] for node in program.nodes if isinstance(node, Linear))
        self._next_attack = max(_FIRST_ATTACK_STEPS, 2.0 * program.size + products / 100)
        self._best = self._layout.root[k.LOW, : program.inputs]
        self._order = itertools.count()
        self._trees = _trees(self._layout)
        self._bar, self._closest = 0.0, np.inf
        self._changed = threading.Condition()

    @property
    def ended(self) -> bool:
        return self.found or any(not (tree.waiting or tree.busy) for tree in self._trees)

    @property
    def proved(self) -> bool:
        return self.ended and not self.found and self.stuck_at is None

    def run(self, until_steps: float, deadline: float, threads: int = 1) -> None:
        """Goes on until it has ended, or `steps` or time.monotonic() reaches its limit. It can be run again."""
        work = self._layout.work()
        if threads > 1:
            # Most searches end before a second thread could start.
            self._serve(work, min(until_steps, self.steps + _SLICE_STEPS), deadline)
        if threads == 1 or self.ended:
            self._serve(work, until_steps, deadline)
            return

        def serve(work: k.Work) -> None:
            try:
                self._serve(work, until_steps, deadline)
            except BaseException:
                self.steps = np.inf  # Stops the other threads.
                raise

        with ThreadPoolExecutor(threads - 1) as pool:
            others = [pool.submit(serve, self._layout.work()) for _ in range(threads - 1)]
            serve(work)
            for other in others:
                other.result()

    def _serve(self, work: k.Work, until_steps: float, deadline: float) -> None:
        while True:
            with self._changed:
                while not (self.ended or self.steps >= until_steps or any(tree.waiting for tree in self._trees)):
                    self._changed.wait(0.05)
                if self.ended or self.steps >= until_steps or time.monotonic() >= deadline:
                    return
                tree = min(self._trees, key=lambda tree: tree.steps / tree.share if tree.waiting else np.inf)
                work.stack[0] = heapq.heappop(tree.waiting)[2]
                tree.busy += 1
                at_root, bar = not self.boxes and sum(tree.busy for tree in self._trees) == 1, self._bar
            left = explore(tree.code, work, float(_SLICE_STEPS * EFFORT_PER_STEP), bar, at_root)
            with self._changed:
                self._collect(tree, work, left)
                tree.busy -= 1
                self._changed.notify_all()
                boxes = self._boxes_to_attack() if time.monotonic() < deadline else None
            if boxes is not None:
                self._attack(*boxes)

    def _boxes_to_attack(self) -> tuple[Reals, Reals] | None:
        """Now and then: the whole range, ever smaller boxes around the best point, and some that are waiting."""
        if self.steps < self._next_attack or self.ended or not self._clauses:
            return None
        self._next_attack, inputs = 2 * self.steps, len(self._best)
        low, high = self._layout.root[: k.HIGH + 1, :inputs]
        reach = np.geomspace(1, 1e-6, _ATTACK_STARTS)[:, None] * (high - low)
        boxes = self._trees[0].waiting
        chosen = self._random.integers(len(boxes), size=_ATTACK_STARTS) if boxes else ()
        waiting = [boxes[index][2][:, :inputs] for index in chosen]
        lows = [*[low] * 2 * _ATTACK_STARTS, *np.maximum(low, self._best - reach), *(box[k.LOW] for box in waiting)]
        highs = [*[high] * 2 * _ATTACK_STARTS, *np.minimum(high, self._best + reach), *(box[k.HIGH] for box in waiting)]
        return np.array(lows), np.array(highs)

    def _attack(self, low: Reals, high: Reals) -> None:
        """Descends from the best of some samples of each box. Extremes often lie on faces, so many samples do too."""
        draws = int(np.clip(self.steps * _SAMPLED_CELLS_PER_STEP / self._program.size / len(low), 1, _MAX_DRAWS))
        starts, margins, nearest = low.copy(), np.full(len(low), np.inf), np.zeros(len(low), dtype=np.int64)
        for _ in range(draws):
            points = low + np.clip(self._random.uniform(-0.3, 1.3, low.shape), 0, 1) * (high - low)
            values = attack.evaluate(self._program, points)
            each = np.array([attack.margin(clause, values) for clause in self._clauses])
            better = each.min(axis=0) < margins
            starts[better], margins[better], nearest[better] = (
                points[better],
                each.min(axis=0)[better],
                each.argmin(axis=0)[better],
            )
        tries = attack.descend(self._program, [self._clauses[i] for i in nearest], starts, low, high, _ATTACK_STEPS)
        with self._changed:
            for index in np.argsort(tries.margins)[:3]:
                self.found = self.found or self._confirm(tries.points[index])

    def _collect(self, tree: _Tree, work: k.Work, left: int) -> None:
        effort, boxes, margin, stuck_at = work.tally[[k.EFFORT, k.BOXES, k.MARGIN, k.STUCK_AT]].tolist()
        steps = effort / EFFORT_PER_STEP + _STEPS_PER_SLICE + left / 4
        self.steps, tree.steps = self.steps + steps, tree.steps + steps
        self.boxes += int(boxes)
        self.least = max(self.least, float(work.tally[k.LEAST]))
        crowded = len(tree.waiting) * self._layout.root.nbytes > _MAX_WAITING_BYTES
        promises = work.stack[: left + 1, k.OPEN, len(tree.code.clauses) - 1].tolist()
        for box, promise in zip(work.stack[:left], promises, strict=False):
            # Around a box that is stuck lie many more like it, so those go last, and the largest first.
            alike, order = stuck_at >= 0 and math.isclose(promise, promises[left], rel_tol=0.01), next(self._order)
            rank = (-np.inf, -order) if crowded else (np.inf, order) if alike else (promise, -order)
            heapq.heappush(tree.waiting, (*rank, box.copy()))
        if margin < np.inf and not self.found:
            self.found = self._confirm(work.best.copy())
            # A point that the runtime did not bear out is not worth stopping for again.
            self._bar = min(self._bar, 2 * margin)
        if margin < self._closest:
            self._closest, self._best = margin, work.best.copy()
            if self._layout.code.machine:
                # If even this one point cannot be closed, no proof is possible, and it is best to learn that early.
                point = self._layout.root.copy()
                point[: k.HIGH + 1, : len(work.best)] = work.best
                heapq.heappush(tree.waiting, (-np.inf, -next(self._order), point))
        if stuck_at >= 0:
            original = self._layout.original
            self.stuck_at = int(original[int(stuck_at)]) if stuck_at < len(original) else -1
