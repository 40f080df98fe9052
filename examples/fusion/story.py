"""`interlock demo`: from the inbox, through the gates and shadow, to a running control loop, and back out."""

import os
import shutil
import textwrap
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from interlock import configs
from interlock.daemon.schemas import write_schemas
from interlock.daemon.terminal import inert, print_table
from interlock.examples.fusion.candidates import BURNERS, FIRST, SECOND, SLOTS, Entry
from interlock.examples.fusion.loop import ControlLoop
from interlock.examples.fusion.plants import write_tables
from interlock.examples.harness import Daemon, expect, free_address, heading
from interlock.gates.policy import load_slot

STEPS_SHOWN = 500
WIDTH = 110
SHADOW_CHECKS_SHOWN = ("shadow.samples", "shadow.eligible", "shadow.paired")


def run(folder: Path, machines: Collection[str], port: int | None = None, serve: bool = False) -> None:
    """`folder` is empty. Raises Refused if an outcome is not the expected one."""
    started = time.monotonic()
    click.echo("Interlock on simulated fusion machines. The plants and their data are made up; all else is real.")
    _write_site(folder, machines, f"127.0.0.1:{port}" if port else free_address())
    entries = [entry for entry in (FIRST, *BURNERS, SECOND) if entry.machine in machines]
    with ExitStack() as stack:
        trainers = ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0))))
        stack.callback(trainers.shutdown, cancel_futures=True)
        trained = {entry.name: trainers.submit(entry.train, folder) for entry in entries}
        daemon = stack.enter_context(Daemon(folder))
        slots = " and ".join(SLOTS[machine] for machine in machines)
        click.echo(f"A daemon serves {slots} at http://{daemon.site.listen}/, under the standard profile.")

        heading("The gates: each candidate is trained by its recipe, and dropped in the inbox")
        for entry, verdict in _verdicts(daemon, [entry for entry in entries if entry is not SECOND], trained):
            report(entry, verdict)
        if "breeder" in machines:
            loop = stack.enter_context(_enrol(daemon))
            _lifecycle(daemon, loop, trained)
        heading("Where things stand")
        _print_states(daemon)
        click.secho(f"\nEvery outcome was the expected one, in {time.monotonic() - started:.0f} s.", fg="green")
        if serve:
            daemon.serve()


def _write_site(folder: Path, machines: Collection[str], address: str) -> None:
    source = Path(configs.__file__).parent
    site = (source / "interlock.yaml").read_text().replace("127.0.0.1:9464", address)
    (folder / "interlock.yaml").write_text(f"{site}settle: 0.2s\npatience: 2s\n")
    write_schemas(folder / "schemas")
    (folder / "slots").mkdir()
    for machine in machines:
        shutil.copyfile(source / "slots" / f"{SLOTS[machine]}.yaml", folder / "slots" / f"{SLOTS[machine]}.yaml")
        (folder / "inbox" / SLOTS[machine]).mkdir(parents=True)
    write_tables(folder / "data")


def report(entry: Entry, verdict: Mapping[str, Any]) -> None:
    failed = [gate for gate in verdict["gates"] if gate["status"] == "fail"]
    state, colour = ("QUARANTINE", "red") if verdict["state"] == "QUARANTINE" else ("STAGING", "green")
    click.echo(f"  {click.style(state.ljust(10), fg=colour, bold=True)}  {entry.name}: {entry.story}")
    for gate in failed:
        _say(f"{gate['name']}: {next(check['message'] for check in gate['checks'] if not check['passed'])}", 14)
    if entry.stopped_by:
        alone = state == "QUARANTINE" and [gate["name"] for gate in failed] == [entry.stopped_by]
        expect(alone, f"{entry.name} to be stopped by the {entry.stopped_by} gate alone")
    else:
        expect({gate["status"] for gate in verdict["gates"]} == {"pass"}, f"{entry.name} to pass every gate")
        _say(f"passed {', '.join(gate['name'] for gate in verdict['gates'])}", 14)


def _verdicts(
    daemon: Daemon, entries: Sequence[Entry], trained: Mapping[str, Future[Path]]
) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Drops each candidate when it is trained, and gives each verdict when it comes."""
    undropped, unjudged = list(entries), list(entries)

    def next_verdict() -> tuple[Entry, dict[str, Any]] | None:
        for entry in [entry for entry in undropped if trained[entry.name].done()]:
            daemon.drop(entry.slot, trained[entry.name].result())
            undropped.remove(entry)
        judged = daemon.judged([entry.name for entry in unjudged])
        return next(((entry, judged[entry.name]) for entry in unjudged if entry.name in judged), None)

    while unjudged:
        entry, verdict = daemon.until(next_verdict, "a verdict")
        unjudged.remove(entry)
        yield entry, verdict


def _enrol(daemon: Daemon) -> ControlLoop:
    heading("Shadow: a controller runs the breeder on its linear schedule, and posts each step over HTTP")
    daemon.command("enroll", FIRST.slot, "breeder-1", "--out", "breeder-1")
    signature = load_slot(daemon.folder / "slots" / f"{FIRST.slot}.yaml").signature
    return ControlLoop(daemon.folder / "breeder-1" / "controller.yaml", signature)


def _lifecycle(daemon: Daemon, loop: ControlLoop, trained: Mapping[str, Future[Path]]) -> None:
    first = _clear_shadow(daemon, FIRST)
    heading("Approval: the controller verifies the signed release, tests it, and swaps it in")
    daemon.command("approve", FIRST.name, "--reason", "beats the schedule in shadow")
    daemon.drop(SECOND.slot, trained[SECOND.name].result())
    _swapped(daemon, loop, first, FIRST)

    heading("A second model must beat the first: on the holdout, and then in shadow")
    report(SECOND, daemon.verdict(SECOND.name))
    second = _clear_shadow(daemon, SECOND)
    daemon.command("approve", SECOND.name, "--reason", f"beats {FIRST.name} in shadow")
    _swapped(daemon, loop, second, SECOND)

    heading("Rollback")
    daemon.command("rollback", FIRST.slot, "--reason", "a drill", "--wait")
    _swapped(daemon, loop, first, FIRST)

    heading("What the control loop saw")
    names = {"": "none", first: FIRST.name, second: SECOND.name}
    stretches = [replace(stretch) for stretch in loop.stretches]
    print_table(
        ("  FROM STEP", "LOADED", "STEPS", "BY THE MODEL", "MISSED", "RMSE (MW)"),
        (
            (f"  {each.first}", names[each.model], each.steps, each.by_model, each.missed, f"{each.rmse:.2f}")
            for each in stretches
        ),
    )
    expect([each.model for each in stretches] == ["", first, second, first], "three swaps, with no gap between models")
    expect(not any(each.missed for each in stretches), "a permitted command at every step")
    expect(all(each.by_model == each.steps for each in stretches[1:-1]), "a model to take every step across the swaps")
    expect(not loop.controller.status()["drops"], "every step to reach the daemon")


def _clear_shadow(daemon: Daemon, entry: Entry) -> str:
    def decided() -> dict[str, Any] | None:
        view = daemon.show(entry.name)
        return view if view and (view["awaits_approval"] or view["state"] == "QUARANTINE") else None

    view = daemon.until(decided, f"shadow to decide on {entry.name}", 120)
    expect(view["awaits_approval"], f"{entry.name} to pass shadow; {view['reason']}")
    _say(f"{entry.name} passed shadow, with no authority:")
    for check in view["trials"][0]["checks"]:
        if check["code"] in SHADOW_CHECKS_SHOWN:
            _say(check["message"], 4)
    return str(view["id"])


def _swapped(daemon: Daemon, loop: ControlLoop, model: str, entry: Entry) -> None:
    daemon.until(lambda: loop.has_run(model, STEPS_SHOWN), f"the controller to run {entry.name}", 60)
    _say(f"{entry.name} took over at step {loop.stretches[-1].first:,}, while the loop ran")


def _print_states(daemon: Daemon) -> None:
    rows = sorted(daemon.status()["candidates"], key=lambda row: (row["slot"], row["state"] == "QUARANTINE"))
    print_table(
        ("  SLOT", "NAME", "STATE", "ID"), ((f"  {row['slot']}", row["name"], row["state"], row["id"]) for row in rows)
    )


def _say(text: str, indent: int = 2) -> None:
    width = min(WIDTH, shutil.get_terminal_size((WIDTH, 0)).columns)
    click.echo(textwrap.fill(inert(text), width, initial_indent=" " * indent, subsequent_indent=" " * (indent + 2)))
