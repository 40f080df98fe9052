"""Commands that change something. Each goes through the daemon's Unix socket, and is recorded with who asked."""

import sys
import time
from itertools import count
from pathlib import Path
from typing import Any

import click

from interlock.daemon.commands import (
    REFUSED,
    app,
    candidate_argument,
    config_option,
    exit_for,
    id_argument,
    json_option,
    reason_option,
    slot_argument,
)
from interlock.daemon.terminal import Progress, inert, print_json, print_verdict

wait_option = click.option("--wait", is_flag=True, help="Wait for the verdict, and exit 1 if it is QUARANTINE.")

_POLL = 0.01
_POLLS_PER_PING = 25


def call(config: Path | None, path: str, **fields: Any) -> Any:
    from interlock.daemon.client import Client
    from interlock.daemon.locate import find_state

    return Client(find_state(config).root).call(path, **fields)


@app.command()
@slot_argument
@candidate_argument
@config_option
@wait_option
@json_option
def submit(slot: str, candidate: Path, config: Path | None, wait: bool, as_json: bool) -> None:
    """Hand a candidate to the daemon, as the inbox does."""
    from interlock.artifacts.intake import name_of, walk_own
    from interlock.daemon.client import Client
    from interlock.daemon.locate import find_state

    client = Client(find_state(config).root)
    client.call("/slot", slot=slot)
    files = {}
    for entry in walk_own(candidate):
        with entry.open() as file:
            files[entry.path] = client.post("/files", file, "application/octet-stream")
    name = inert(name_of(candidate))
    _follow(config, client.call("/submit", slot=slot, name=name, files=files), wait, as_json)


@app.command()
@id_argument
@reason_option
@config_option
@wait_option
@json_option
def regate(candidate: str, reason: str, config: Path | None, wait: bool, as_json: bool) -> None:
    """Judge a quarantined or blocked candidate again. Today's policy, data and incumbent apply."""
    _follow(config, call(config, "/regate", candidate=candidate, reason=reason), wait, as_json)


def _follow(config: Path | None, answer: dict[str, Any], wait: bool, as_json: bool) -> None:
    if not wait:
        _print_answer(answer, as_json)
        return
    from interlock.artifacts.errors import BadEnvironment
    from interlock.daemon.client import daemon_runs
    from interlock.daemon.commands.inspect import open_state
    from interlock.daemon.views import candidate_view

    state, reader = open_state(config)
    with Progress() as progress:
        for poll in count(1):
            if (candidate := reader.find(answer["id"])).state != "RECEIVED":
                break
            note = reader.notes("progress").get((candidate.slot, candidate.id), {"step": "queued", "blocked": False})
            if note["blocked"]:
                break
            if poll % _POLLS_PER_PING == 0 and not daemon_runs(state.root):
                raise BadEnvironment(f"the daemon stopped; it will judge {candidate.id} when it is back")
            progress(note["step"])
            time.sleep(_POLL)
            reader.db.executescript("BEGIN")  # ends the last snapshot, and takes a new one
    view = candidate_view(reader, state.store, candidate)
    print_json(view) if as_json else print_verdict(view)
    exit_for({"RECEIVED": "blocked", "QUARANTINE": "fail"}.get(candidate.state, "pass"))


def _print_answer(answer: dict[str, Any], as_json: bool = False) -> None:
    print_json(answer) if as_json else click.echo(inert(f"{answer['id']}  {answer['name']} is in {answer['state']}"))


@app.command()
@id_argument
@reason_option
@config_option
def approve(candidate: str, reason: str, config: Path | None) -> None:
    """Release a model that has passed shadow. It goes to the slot's canaries if it has any, else to all."""
    _print_answer(call(config, "/approve", candidate=candidate, reason=reason))


@app.command()
@id_argument
@reason_option
@config_option
def reject(candidate: str, reason: str, config: Path | None) -> None:
    """Quarantine a model that is not live."""
    _print_answer(call(config, "/reject", candidate=candidate, reason=reason))


@app.command()
@slot_argument
@reason_option
@config_option
@click.option("--to", metavar="ID|none", help="Default: the model before.")
@click.option("--wait", is_flag=True, help="Wait until every controller has switched.")
@click.option("--timeout", type=click.FloatRange(0), default=30, show_default=True, help="Seconds that --wait waits.")
def rollback(slot: str, reason: str, config: Path | None, to: str | None, wait: bool, timeout: float) -> None:
    """Take the live model out, and restore an earlier one. Promotions are frozen until `resume`."""
    answer = call(config, "/rollback", slot=slot, to=to, reason=reason)
    if answer["passed_over"]:
        click.echo(inert(answer["passed_over"]))
    click.echo(f"{slot} now has {answer['to'] or 'no model'}; promotions are frozen until `interlock resume {slot}`")
    if answer["unproved"]:
        click.echo("it is not yet proved under today's limits; controllers enforce them, and a failed proof alerts")
    if answer["held"]:
        click.echo(f"controllers are not told until then, as {answer['held']}")
    deadline = time.monotonic() + timeout
    with Progress() as progress:
        while wait and (behind := call(config, "/behind", slot=slot)):
            if time.monotonic() >= deadline:
                progress("")
                click.echo(f"these controllers have not switched: {', '.join(behind)}")
                sys.exit(REFUSED)
            progress(f"waiting for {', '.join(behind)}")
            time.sleep(0.1)
    if wait:
        click.echo("every controller has switched")


@app.command()
@slot_argument
@reason_option
@config_option
def resume(slot: str, reason: str, config: Path | None) -> None:
    """Allow promotions again after a rollback."""
    call(config, "/resume", slot=slot, reason=reason)
    click.echo(f"{slot} can promote again")
