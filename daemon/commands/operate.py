"""Commands that change something. Each goes through the daemon's Unix socket, and is recorded with who asked."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from interlock.daemon.commands import REFUSED, CandidateId, Config, Json, SlotName, app, exit_for
from interlock.daemon.terminal import Progress, inert, print_json, print_verdict

Reason = Annotated[str, typer.Option(help="Why. It goes in the ledger.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for the verdict, and exit 1 if it is QUARANTINE.")]

_POLL = 0.01


def call(config: Path | None, path: str, **fields: Any) -> Any:
    from interlock.daemon.client import Client
    from interlock.daemon.locate import find_state

    return Client(find_state(config).root).call(path, **fields)


@app.command()
def submit(
    slot: SlotName,
    candidate: Annotated[Path, typer.Argument(exists=True, help="A folder, an archive or a model file.")],
    config: Config = None,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Hand a candidate to the daemon, as a drop in the inbox does."""
    from interlock.artifacts.intake import walk_own
    from interlock.daemon.client import Client
    from interlock.daemon.locate import find_state

    client = Client(find_state(config).root)
    client.call("/slot", slot=slot)
    files = {}
    for entry in walk_own(candidate):
        with entry.open() as file:
            files[entry.path] = client.post("/files", file, "application/octet-stream")
    name = inert(candidate.name if candidate.name not in ("", "..") else candidate.resolve().name)
    _follow(config, client.call("/submit", slot=slot, name=name, files=files), wait, as_json)


@app.command()
def regate(
    candidate: CandidateId, reason: Reason, config: Config = None, wait: Wait = False, as_json: Json = False
) -> None:
    """Judge a quarantined or blocked candidate again, under today's policy, data and incumbent."""
    _follow(config, call(config, "/regate", candidate=candidate, reason=reason), wait, as_json)


def _follow(config: Path | None, answer: dict[str, Any], wait: bool, as_json: bool) -> None:
    if not wait:
        return _print_answer(answer, as_json)
    from interlock.artifacts.errors import BadEnvironment
    from interlock.daemon.client import daemon_runs
    from interlock.daemon.commands.inspect import open_state
    from interlock.daemon.views import candidate_view

    state, reader = open_state(config)
    with Progress() as progress:
        while (candidate := reader.find(answer["id"])).state == "RECEIVED":
            note = reader.notes("progress").get((candidate.slot, candidate.id), {"step": "queued", "blocked": False})
            if note["blocked"]:
                break
            if not daemon_runs(state.root):
                raise BadEnvironment(f"the daemon stopped; it will judge {candidate.id} when it is back")
            progress(note["step"])
            time.sleep(_POLL)
            reader.db.executescript("BEGIN")  # ends the last snapshot, and takes a new one
    view = candidate_view(reader, state.store, candidate)
    print_json(view) if as_json else print_verdict(view)
    raise exit_for({"RECEIVED": "blocked", "QUARANTINE": "fail"}.get(candidate.state, "pass"))


def _print_answer(answer: dict[str, Any], as_json: bool = False) -> None:
    print_json(answer) if as_json else typer.echo(inert(f"{answer['id']}  {answer['name']} is in {answer['state']}"))


@app.command()
def approve(candidate: CandidateId, reason: Reason, config: Config = None) -> None:
    """Release a model that has passed shadow: to the slot's canaries if it has any, else to all."""
    _print_answer(call(config, "/approve", candidate=candidate, reason=reason))


@app.command()
def reject(candidate: CandidateId, reason: Reason, config: Config = None) -> None:
    """Quarantine a model that is not live."""
    _print_answer(call(config, "/reject", candidate=candidate, reason=reason))


@app.command()
def rollback(
    slot: SlotName,
    reason: Reason,
    config: Config = None,
    to: Annotated[str | None, typer.Option(metavar="ID|none", help="Default: the model before.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until every controller has switched.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds that --wait waits.")] = 30.0,
) -> None:
    """Take the live model out, restore an earlier one, and freeze promotions until `resume`."""
    answer = call(config, "/rollback", slot=slot, to=to, reason=reason)
    if answer["passed_over"]:
        typer.echo(inert(answer["passed_over"]))
    typer.echo(f"{slot} now has {answer['to'] or 'no model'}; promotions are frozen until `interlock resume {slot}`")
    if answer["unproved"]:
        typer.echo("it is not yet proved under today's limits; controllers enforce them, and a failed proof alerts")
    if answer["held"]:
        typer.echo(f"controllers are not told until then, as {answer['held']}")
    deadline = time.monotonic() + timeout
    with Progress() as progress:
        while wait and (behind := call(config, "/behind", slot=slot)):
            if time.monotonic() >= deadline:
                progress("")
                typer.echo(f"these controllers have not switched: {', '.join(behind)}")
                raise typer.Exit(REFUSED)
            progress(f"waiting for {', '.join(behind)}")
            time.sleep(0.1)
    if wait:
        typer.echo("every controller has switched")


@app.command()
def resume(slot: SlotName, reason: Reason, config: Config = None) -> None:
    """Allow promotions again after a rollback."""
    call(config, "/resume", slot=slot, reason=reason)
    typer.echo(f"{slot} can promote again")
