"""Commands that read the ledger. They work while the daemon is down."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from interlock.daemon.commands import (
    a_path,
    all_checks_option,
    app,
    config_option,
    id_argument,
    json_option,
    slot_argument,
)
from interlock.daemon.terminal import inert, print_json, print_table, print_verdict, when

if TYPE_CHECKING:
    from interlock.daemon.reader import Reader
    from interlock.daemon.state import StateFolder

_SETTLED_SHOWN = 15


def open_state(config: Path | None) -> tuple[StateFolder, Reader]:
    """A reader that sees one moment of the ledger."""
    from interlock.daemon.locate import find_state
    from interlock.daemon.reader import Reader

    state = find_state(config)
    reader = Reader.open(state.ledger)
    reader.db.execute("BEGIN")
    return state, reader


@app.command()
@config_option
@json_option
@click.option("--all", "everything", is_flag=True, help="List old candidates too.")
def status(config: Path | None, as_json: bool, everything: bool) -> None:
    """What is live, what waits for you, and what is wrong."""
    from interlock.daemon.client import daemon_runs
    from interlock.daemon.views import status_view

    state, reader = open_state(config)
    view: dict[str, Any] = status_view(reader) | {"running": daemon_runs(state.root)}
    if as_json:
        return print_json(view)
    if not view["running"]:
        click.secho("The daemon is not running. Controllers keep the models that they have.\n", fg="yellow")
    for alert in view["alerts"]:
        click.secho(inert(f"ALERT {alert['slot'] or 'site'}: {alert['message']}"), fg="red")
    print_table(("SLOT", "LIVE", "RELEASE", "LOOKS LEFT", "NEXT"), map(_slot_row, view["slots"]))
    rows = view["candidates"]
    settled = [row for row in rows if row["state"] in ("RETIRED", "QUARANTINE")]
    settled.sort(key=lambda row: row["changed_at"])
    hidden = set() if everything else {id(row) for row in settled[:-_SETTLED_SHOWN]}
    click.echo()
    print_table(
        ("ID", "SLOT", "NAME", "STATE", "SINCE", "WHY"),
        (
            (row["id"], row["slot"], row["name"], row["state"], when(row["changed_at"]), _why(row))
            for row in rows
            if id(row) not in hidden
        ),
    )
    if hidden:
        click.echo(f"and {len(hidden)} older; --all lists them")
    if fleet := [_controller_row(slot, each) for slot in view["slots"] for each in slot["controllers"]]:
        click.echo()
        print_table(("CONTROLLER", "SLOT", "RUNS", "RELEASE", "LAST HEARD", "NOTE"), fleet)
    return None


def _why(row: dict[str, Any]) -> str:
    return f"the same bytes as {row['same_as']}" if row["same_as"] else str(row["reason"])


def _slot_row(slot: dict[str, Any]) -> list[object]:
    live, seat = slot["incumbent"], slot["seat"]
    upcoming = f"{seat['name']} is in {seat['state'].lower()}" if seat else ""
    if seat and seat["awaits_approval"]:
        upcoming = f"{seat['name']} passed shadow: interlock approve {seat['id']} --reason ..."
    if slot["frozen"]:
        upcoming = f"frozen until `interlock resume {slot['name']}`; {slot['frozen']}"
    looks = "-" if slot["looks_left"] is None else slot["looks_left"]
    return [
        slot["name"],
        f"{live['name']} ({live['id']})" if live else "no model",
        slot["serial"] or "-",
        looks,
        upcoming,
    ]


def _controller_row(slot: dict[str, Any], report: dict[str, Any]) -> list[object]:
    if "at" not in report:
        return [report["name"], slot["name"], "-", "-", "never", ""]
    note = report.get("error") or ("" if report["current"] else "has not switched")
    runs = report.get("model") or "no model"
    return [report["name"], slot["name"], runs, report["serial"] or "-", when(report["at"]), note]


@app.command()
@id_argument
@config_option
@json_option
@all_checks_option
def show(candidate: str, config: Path | None, as_json: bool, every_check: bool) -> None:
    """A candidate's verdict, gate by gate."""
    from interlock.daemon.views import candidate_view

    state, reader = open_state(config)
    view = candidate_view(reader, state.store, reader.find(candidate))
    if as_json:
        print_json(view)
    else:
        print_verdict(view, every_check)


@app.command()
@slot_argument
@config_option
@json_option
def history(slot: str, config: Path | None, as_json: bool) -> None:
    """Everything that happened in a slot: when, by whom and why."""
    from interlock.daemon.views import describe

    _, reader = open_state(config)
    records = list(reader.records(slot=slot))
    if not records:
        reader.slot(slot)
    if as_json:
        print_json({"slot": slot, "records": [vars(record) | {"summary": describe(record)} for record in records]})
    else:
        rows = ((when(record.at), record.actor, record.candidate, describe(record)) for record in records)
        print_table(("WHEN", "WHO", "ID", "WHAT"), rows)


@app.command()
@id_argument
@config_option
@click.option("--out", type=a_path(dir_okay=False), help="Default: report-<id>.html.")
def report(candidate: str, config: Path | None, out: Path | None) -> None:
    """Write a candidate's evidence as one HTML file."""
    from interlock.daemon.report import report

    state, reader = open_state(config)
    found = reader.find(candidate)
    path = out or Path(f"report-{found.id}.html")
    path.write_text(report(reader, state, found), encoding="utf-8")
    click.echo(path)
