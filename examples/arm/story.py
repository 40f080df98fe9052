"""The arm demo, from cloning to the verdict. Nothing here depends on how the policies turn out."""

import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadEnvironment
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.daemon.reader import Reader
from interlock.daemon.terminal import print_verdict
from interlock.examples.arm import cloning
from interlock.examples.arm.memory import ENTRIES, Recorder, Router
from interlock.examples.harness import Daemon, expect, free_address, heading
from interlock.gates.actors import Scripted
from interlock.gates.case import Case
from interlock.gates.policy import SlotPolicy, load_slot
from interlock.gates.rollout_checks import protection
from interlock.gates.rollout_trials import Score, Trials

SEEDS = 5
PREDICTION = "predicted: [{check: rollout.success_rate, band: [0.7, 1]}]\n"


def tell(folder: Path) -> int:
    heading("A simulated six-joint arm (MuJoCo) must reach to within 0.18 m of a target in 512 steps")
    slot_file = _lay_out(folder)
    _train(folder, slot_file.parent)
    slot = load_slot(slot_file)
    with Daemon(folder) as daemon:
        heading("Certification: one look at 24 sealed targets")
        daemon.drop(slot.name, folder / "cloned")
        verdict = daemon.verdict("cloned")
        print_verdict(verdict | {"trials": []})
        gates = {gate["name"]: gate for gate in verdict["gates"]}
        expect("actors" in gates["rollout"]["evidence"], "the episodes to be played")
        _report(gates["export"]["evidence"]["seeds"], gates["rollout"])
        heading("A second look at the same targets")
        daemon.drop(slot.name, folder / "second-try")
        click.echo(f"  {daemon.until(lambda: _refusal(daemon, 'second-try'), 'the second look to be refused')}")
        policy = _judged_model(daemon, verdict["id"])
    heading(f"A memory of {ENTRIES:,} past actions behind the dual gate, with that policy as its fallback")
    _try_memory(slot, policy, folder)
    click.echo("\nAll of this is simulated, and says nothing about a real arm.")
    return 0


def _lay_out(folder: Path) -> Path:
    (slots := folder / "slots").mkdir(parents=True, exist_ok=True)
    (folder / "inbox" / "arm-reach").mkdir(parents=True, exist_ok=True)
    site = f"inbox: inbox\nstate: state\nlisten: {free_address()}\nslots: [slots/*.yaml]\n"
    (folder / "interlock.yaml").write_text(site)
    # A real seal is secret. This one is fixed, so that the demo repeats.
    (slots / "targets.seal").write_text("the arm demo's sealed targets\n")
    return Path(shutil.copyfile(Path(__file__).with_name("slot.yaml"), slots / "arm-reach.yaml"))


def _train(folder: Path, slots: Path) -> None:
    torch.set_num_threads(1)
    seen, asked = cloning.demonstrations()
    click.echo(f"  recorded {len(seen):,} steps of a scripted teacher, on {cloning.EPISODES} training targets")
    cloning.save(cloning.clone(seen, asked, seed=0, updates=0), slots / "untrained.pt2")
    names = [f"seed-{seed}.pt2" for seed in range(SEEDS)]
    for name in ("cloned", "second-try"):
        (folder / name).mkdir()
    for seed, name in enumerate(names):
        cloning.save(cloning.clone(seen, asked, seed), folder / "cloned" / name)
        click.echo(f"  cloned a 41-256-256-6 policy from seed {seed}")
    (folder / "cloned" / "candidate.yaml").write_text(f"seeds: [{', '.join(names)}]\n{PREDICTION}")
    cloning.save(cloning.clone(seen, asked, SEEDS, updates=50), folder / "second-try" / "model.pt2")
    (folder / "second-try" / "candidate.yaml").write_text("model: model.pt2\n")


def _report(seeds: list[dict[str, Any]], rollout: dict[str, Any]) -> None:
    actors, count = rollout["evidence"]["actors"], rollout["evidence"]["episodes"]
    rows = [
        (seed["name"], f"{round(seed['validation']['success_rate'] * count)}/{count}", f"seed {seed['name']}")
        for seed in seeds
    ]
    chosen = next(seed["name"] for seed in seeds if seed["chosen"])
    click.echo(f"\n  {'':12}{'validation':>11}{'sealed':>8}{'first failure':>15}{'tracking error, m':>22}")
    for name, validation, role in (*rows, ("untrained", "", "baseline"), ("teacher", "", "reference")):
        score = actors[role]
        sealed, error = f"{score['successes']}/{count}", "{mean:.3f} (sd {sd:.3f})".format(**score["tracking_error"])
        mark = "  the median: it bears the verdict" if name == chosen else ""
        click.echo(f"  {name:12}{validation:>11}{sealed:>8}{score['first_failure_horizon']:>15}{error:>22}{mark}")
    click.echo()
    for check in rollout["checks"]:
        click.echo(f"  {'ok' if check['passed'] else 'x '} {check['message']}")


def _refusal(daemon: Daemon, name: str) -> str | None:
    try:
        expect(not daemon.judged([name]), "the second candidate to wait for fresh targets")
    except BadEnvironment as error:
        expect("look" in str(error), f"the budget of looks to refuse it, and not this: {error}")
        return str(error)
    return None


def _judged_model(daemon: Daemon, candidate: str) -> Model:
    with closing(Reader.open(daemon.state.ledger)) as reader:
        kept = (reader.find(candidate).verdict or {})["model"]
    return Model(daemon.state.store.get(kept["onnx"]), Binding.from_json(kept["binding"]))


def _try_memory(slot: SlotPolicy, policy: Model, folder: Path) -> None:
    """On three separate sets of validation targets: to fill the memory, to shadow it, and to let it act."""
    rollout = slot.gates.rollout
    assert rollout is not None
    case = Case(slot, policy, Dataset(slot), folder, folder)

    def play(seed: int, episodes: int, **actors: Recorder | Router) -> dict[str, Score]:
        trials = Trials(case, rollout.model_copy(update={"seed": seed, "episodes": episodes}))
        return trials.play({name: Scripted(actor) for name, actor in actors.items()}, sealed=False)

    past, shadow = Recorder(policy), Recorder(policy)
    play(1, 72, policy=past)
    play(2, 24, policy=shadow)
    router = Router(slot, policy, past)
    reasons: Counter[str] = Counter()
    differences = []
    for x, acted, contacts in shadow.columns():
        command, routed = router.route(x, contacts)
        reasons.update(routed.reasons[index] for index in routed.reason)
        differences.append(np.abs(command - acted)[routed.admitted].max(axis=1, initial=0) / 2)
    eligible = _print_reasons("with no authority", reasons)
    difference = float(np.quantile(np.concatenate(differences), 0.95)) if eligible else float("nan")
    click.echo(f"  p95 difference from the policy: {difference:.3f} of the limits' span")
    limits = f"an eligible rate of {slot.shadow.min_eligible:.0%} and a difference of {slot.shadow.max_difference:g}"
    if not (eligible >= slot.shadow.min_eligible and difference <= slot.shadow.max_difference):
        click.echo(f"  It misses the limits, {limits}. Nothing is routed, so there are no paired results.")
        return
    click.echo(f"  It meets the limits, {limits}, so it may act.\n")
    scores = play(3, 24, policy=Recorder(policy), routed=router)
    _print_reasons("acting", router.reasons)
    for name, score in scores.items():
        error = score.to_json()["tracking_error"]["mean"]
        click.echo(f"  {name}: {score.successes}/24 targets reached, tracking error {error:.3f} m")
    checks = protection(scores["routed"], scores["policy"], "policy", rollout)
    for check in checks:
        click.echo(f"  {'ok' if check.passed else 'x '} routed: {check.message}")
    click.echo(f"  decision: {'accept' if all(check.passed for check in checks) else 'protect the policy'}")


def _print_reasons(mode: str, reasons: Counter[str]) -> float:
    rate = reasons["admitted"] / reasons.total()
    click.echo(f"  {mode}: eligible on {reasons['admitted']:,} of {reasons.total():,} steps ({rate:.1%}); rejected by")
    for name, count in reasons.most_common():
        if name != "admitted":
            click.echo(f"    {name:<16}{count:>7,}")
    return rate
