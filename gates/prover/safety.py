"""Settles the envelope's claims about one model in machine arithmetic, by the cheapest means that works.

In order: sampled inputs, intervals, clamps, gradient search, and branch and bound. Only the last needs compiled code.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from interlock.artifacts import probes
from interlock.controller.signature import Floats
from interlock.gates.prover import attack, clamps
from interlock.gates.prover.exposed import Exposed, compare_nodes_alone
from interlock.gates.prover.intervals import hazards, propagate
from interlock.gates.prover.lowering import Lowered, lower
from interlock.gates.prover.program import Atom, Clause, Ids, Map, Reals, Unsupported
from interlock.gates.prover.witness import Claim, Witness

_CORNERS = 1024
_SAMPLES = 512
_ATTACK_STARTS = 16
_ATTACK_STEPS = 24
_MAX_HAZARDS_ATTACKED = 24
_FIRST_STEPS = 2_000
_LONGEST_TURN = 64_000
# Once a claim is known to be beyond proof, the search for a breach of it goes on for this many steps.
_STEPS_PAST_HOPE = 20_000
_PREFIX = "interlock.prover/"


@dataclass
class Effort:
    steps: int = 0
    boxes: int = 0
    timed_out: bool = False


def settle(witness: Witness, steps: int, seconds: float, progress: Callable[[str], None]) -> Effort:
    """Sets the outcome of each of the witness's claims. After a breach, no more is spent on proofs."""
    random, box = np.random.default_rng(0), witness.box
    middle = (box.low.astype(np.float64) + box.high) / 2
    faces = np.where(np.eye(len(middle), dtype=np.bool_)[:256], np.stack([box.low, box.high])[:, None], middle)
    special = np.vstack([middle, np.zeros_like(middle), *faces])
    witness.replay(np.vstack([probes.corners(box, _CORNERS), special, probes.uniform(box, _SAMPLES)]))
    try:
        return _Proof(witness).settle(random, steps, seconds, progress)
    except Unsupported as error:
        witness.replay(probes.uniform(box, 32 * _SAMPLES, seed=1))
        witness.climb(random)
        for claim in (witness.finite, *witness.claims):
            if claim.outcome != "breached" and (claim.outcome != "proved" or witness.finite.outcome != "proved"):
                claim.outcome, claim.obstacle, claim.bound = "undecided", f"the proof stopped at {error}", np.inf
                claim.unmodelled = True
        return Effort()


def _lowered(witness: Witness) -> tuple[onnx.ModelProto, Lowered, Ids, Ids]:
    """The model with the runner's steps, its program, the variables of every output, and those of the command."""
    model, binding = onnx.load_from_string(witness.model.onnx), witness.model.binding
    inputs: dict[str, tuple[int, ...]] = {binding.input: (1, len(witness.signature.inputs))}
    if binding.state is not None:
        inputs[binding.state.input] = (1, len(binding.state.low))
    # The runner takes every output as float32, and a classifier's command as the first of its top classes.
    for role, name in binding.outputs.items():
        model.graph.node.append(helper.make_node("Cast", [name], [_PREFIX + role], to=onnx.TensorProto.FLOAT))
    names, command = [_PREFIX + role for role in binding.outputs], _PREFIX + "value"
    if "value" not in binding.outputs:
        scores = _PREFIX + ("logits" if "logits" in binding.outputs else "probabilities")
        model.graph.node.append(helper.make_node("Flatten", [scores], [scores + "/row"], axis=0))
        model.graph.node.append(helper.make_node("ArgMax", [scores + "/row"], [command], axis=1))
    lowered = lower(model, inputs, [*names, command], machine=True)
    return model, lowered, np.concatenate([lowered.outputs[name] for name in names]), lowered.outputs[command]


class _Proof:
    def __init__(self, witness: Witness) -> None:
        self._witness = witness
        self._low, self._high = witness.box.low.astype(np.float64), witness.box.high.astype(np.float64)
        self._model, self._lowered, self._outputs, self._command = _lowered(witness)
        rules = witness.signature.rules
        variables = [*range(len(witness.signature.inputs)), *self._command.tolist()]
        self._terms = [
            [(variable, weight) for variable, weight in zip(variables, row.tolist(), strict=True) if weight]
            for row in np.hstack([rules.on_inputs, rules.on_outputs])
        ]
        self._program, self._rules = self._lowered.program.with_sums(self._terms)
        self._bounds = propagate(self._program, self._low, self._high)
        self._doubtful = self._outputs[~self._bounds.finite[self._outputs]]
        self._hazards = hazards(self._program, self._bounds, self._doubtful) if self._doubtful.size else []

    def settle(
        self, random: np.random.Generator, steps: int, seconds: float, progress: Callable[[str], None]
    ) -> Effort:
        witness, effort = self._witness, Effort()
        self._compare_with_runtime()
        if not self._doubtful.size:
            witness.finite.outcome = "proved" if witness.finite.outcome == "undecided" else witness.finite.outcome
        self._close_cheaply()
        self._attack(random)
        if witness.finite.outcome == "undecided" and not witness.breached:
            seconds = self._branch([witness.finite], effort, steps, seconds, progress)
            self._close_cheaply()
        if not witness.breached:
            self._branch(witness.undecided, effort, steps, seconds, progress)
        for claim in witness.undecided:
            claim.obstacle = claim.obstacle or witness.finite.obstacle or self._obstacle(claim, None, steps)
        return effort

    def _compare_with_runtime(self) -> None:
        """A last defence against a fault in our model of an operator, or a runtime that strays from its standard."""
        box, exposed = self._witness.box, Exposed(self._model, self._lowered)
        for point in np.vstack([probes.corners(box, 2), probes.uniform(box, 2)]):
            seen = np.concatenate([values[0] for values in self._witness.predict(point[None]).tensors.values()])
            bounds = propagate(self._program, point.astype(np.float64), point.astype(np.float64))
            exposed.compare(self._feed(point), bounds)
            if len(seen) != len(self._outputs) or not bounds.admit(self._outputs, seen):
                raise Unsupported(
                    "a check of its own: ONNX Runtime's outputs are not what the graph's operators define"
                )
        compare_nodes_alone(self._model, self._lowered, self._feed(point))

    def _feed(self, point: Reals) -> dict[str, Floats]:
        binding = self._witness.model.binding
        x, state = np.split(point[None].astype(np.float32), [len(self._witness.signature.inputs)], axis=1)
        return {binding.input: x} | ({binding.state.input: state} if binding.state else {})

    def _clause(self, claim: Claim) -> Clause:
        """Met where the claim is broken. A command is a float32, so it breaks a limit by a visible amount."""
        if claim.kind == "rule":
            return (Atom(self._rules[claim.index], -1.0, -float(np.nextafter(claim.limit, np.inf))),)
        past = claim.limit + max(2.0**-28 * abs(claim.limit), 2.0**-150)
        return (Atom(int(self._command[claim.index]), 1.0 if claim.kind == "low" else -1.0, -past),)

    def _close_cheaply(self) -> None:
        bounds = self._bounds
        if self._witness.finite.outcome == "proved" and self._doubtful.size:
            bounds = replace(bounds, nan=bounds.nan & ~self._program.feeding([*self._doubtful]))
        for claim in self._witness.claims:
            atom = self._clause(claim)[0]
            claim.bound = min(claim.bound, -bounds.least(atom))
            if claim.outcome != "undecided":
                continue
            terms = dict[int, float]()
            for variable, weight in self._terms[claim.index] if claim.kind == "rule" else [(atom.variable, -atom.sign)]:
                terms[variable] = terms.get(variable, 0.0) + weight
            if claim.bound > claim.limit and not bounds.nan[list(terms)].any():
                claim.bound = min(claim.bound, clamps.most(self._program, bounds, terms, claim.limit))
            if claim.bound <= claim.limit:
                claim.outcome = "proved"

    def _attack(self, random: np.random.Generator) -> None:
        witness = self._witness
        aims = [(self._clause(claim), claim.where) for claim in witness.claims if claim.outcome != "proved"]
        if witness.finite.outcome == "undecided":
            for variable in self._hazards[:: 1 + len(self._hazards) // _MAX_HAZARDS_ATTACKED]:
                node = self._program.node_of(variable)
                driver = (
                    int(node.sources[0, variable - node.start])
                    if isinstance(node, Map) and node.sources.size
                    else variable
                )
                aims += [((Atom(driver, sign, 0.0),), None) for sign in (1.0, -1.0)]
        if not aims:
            return
        starts = random.uniform(self._low, self._high, (len(aims), _ATTACK_STARTS, len(self._low)))
        for group, (_, worst) in zip(starts, aims, strict=True):
            group[0] = group[0] if worst is None else worst
        clauses = [clause for clause, _ in aims for _ in range(_ATTACK_STARTS)]
        program = self._program.only(clause[0].variable for clause, _ in aims)
        points = starts.reshape(-1, len(self._low))
        witness.replay(attack.descend(program, clauses, points, self._low, self._high, _ATTACK_STEPS).points)
        if not witness.breached:
            witness.replay(attack.junctions(program, self._low, self._high, random))
            witness.climb(random)

    def _branch(
        self, claims: list[Claim], effort: Effort, steps: int, seconds: float, progress: Callable[[str], None]
    ) -> float:
        """The claims take turns, with a growing share of the steps. Gives the seconds that are left."""
        if not claims:
            return seconds
        progress("loading the prover, which is compiled on its first run")
        from interlock.gates.prover.kernel_cache import load_kernel
        from interlock.gates.prover.search import Search

        load_kernel()
        deadline, witness = time.monotonic() + seconds, self._witness

        def confirm(point: Reals) -> bool:
            witness.replay(point[None])
            return witness.breached

        def search_for(claim: Claim) -> Search:
            if claim.kind == "finite":
                return Search(self._program, self._bounds, [], self._doubtful, True, confirm)
            return Search(self._program, self._bounds, [self._clause(claim)], self._doubtful[:0], True, confirm)

        pending, share = [(claim, search_for(claim)) for claim in claims], _FIRST_STEPS
        while pending and effort.steps < steps and not witness.breached and not effort.timed_out:
            progress(f"branch and bound, {len(pending)} open after {effort.steps:,} steps")
            for claim, search in pending:
                before = search.steps, search.boxes
                search.run(search.steps + min(share, max(1, (steps - effort.steps) // len(pending))), deadline)
                effort.steps += int(np.ceil(search.steps - before[0]))
                effort.boxes += search.boxes - before[1]
                effort.timed_out = not search.ended and time.monotonic() >= deadline
                if claim.kind != "finite":
                    claim.bound = min(claim.bound, -self._clause(claim)[0].threshold - search.least)
                if search.proved and claim.outcome == "undecided":
                    claim.outcome, claim.bound = "proved", min(claim.bound, claim.limit)
                if witness.breached:
                    return 0.0
                claim.obstacle = self._obstacle(claim, search.stuck_at, steps)
            pending = [(c, s) for c, s in pending if not s.ended and (s.stuck_at is None or s.steps < _STEPS_PAST_HOPE)]
            share = min(2 * share, _LONGEST_TURN)
        return deadline - time.monotonic()

    def _obstacle(self, claim: Claim, stuck_at: int | None, steps: int) -> str:
        if claim.outcome != "undecided":
            return ""
        if stuck_at == -1:
            return "rounding and the runtime's approximate kernels could take it past the limit"
        blamed = (
            stuck_at if stuck_at is not None else self._hazards[0] if claim.kind == "finite" and self._hazards else None
        )
        node = None if blamed is None else self._program.node_of(blamed)
        spent = f"the budget of {steps:,} steps ran out"
        if node is None:
            return spent
        return f"{node.label} may overflow or leave its domain" + (f", and {spent}" if stuck_at is None else "")
