"""`interlock init`."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from interlock.artifacts.errors import BadConfig
from interlock.daemon.commands import app
from interlock.daemon.terminal import inert

Texts = list[str] | None


def _names(given: Texts) -> list[str]:
    return [name.strip() for text in given or () for name in text.split(",") if name.strip()]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False, help="A new site, or one to add to.")],
    data: Annotated[list[Path] | None, typer.Option(metavar="TABLE", help="Repeat it for several files.")] = None,
    outputs: Annotated[Texts, typer.Option(metavar="NAMES", help="What the model predicts, with commas.")] = None,
    inputs: Annotated[Texts, typer.Option(metavar="NAMES", help="In the model's order. Default: the rest.")] = None,
    ignore: Annotated[Texts, typer.Option(metavar="NAMES", help="Columns that are not inputs.")] = None,
    name: Annotated[str | None, typer.Option(help="The slot's. Default: that of the first output.")] = None,
    ranges: Annotated[
        Texts, typer.Option("--range", metavar="NAME=LOW:HIGH", help="All that a sensor can report. * names all.")
    ] = None,
    limits: Annotated[Texts, typer.Option(metavar="NAME=LOW:HIGH", help="The hardware's limits on an output.")] = None,
    time: Annotated[str | None, typer.Option(metavar="NAME|none", help="The column that orders the rows.")] = None,
    group: Annotated[str | None, typer.Option(metavar="NAME|none", help="Each row's shot, unit or episode.")] = None,
    block: Annotated[int | None, typer.Option(min=2, help="Rows in a block, where there is no group.")] = None,
    classify: Annotated[bool, typer.Option("--classify", help="The output's numbers are classes.")] = False,
    classes: Annotated[Texts, typer.Option(metavar="NAMES", help="In the order of the model's scores.")] = None,
    columns: Annotated[Texts, typer.Option(metavar="NAMES", help="Every column, if there is no header.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, where 1,234 reads both ways.")] = None,
    encoding: Annotated[str, typer.Option(help="Of a text table.", show_default="UTF-8")] = "utf-8-sig",
    time_format: Annotated[str | None, typer.Option(help="For dates that read both ways: %d/%m/%Y %H:%M.")] = None,
    missing: Annotated[Texts, typer.Option(metavar="NUMBERS", help="Marks of a bad reading, such as -9999.")] = None,
    env: Annotated[str | None, typer.Option(help="A Gymnasium id or module:factory, in place of labels.")] = None,
    policy: Annotated[Path | None, typer.Option(exists=True, help="With --env: a candidate to record.")] = None,
) -> None:
    """Draft a site, its keys and a slot, from a labelled table or from a simulator."""
    from interlock.artifacts.data_policy import Layout
    from interlock.artifacts.yamlfile import FILL_IN, Document
    from interlock.controller.names import checked_name
    from interlock.daemon.drafting.draft import with_bounds
    from interlock.daemon.drafting.folder import problems, write_site
    from interlock.daemon.drafting.from_table import Request, draft_from_tables

    wanted = _names(outputs)
    if not env and not (data and wanted):
        raise BadConfig("give --data TABLE and --outputs NAMES; or, for a policy with no labelled table, --env ID")
    if policy and (data or not env):
        raise BadConfig("--policy records observations in --env, in place of --data")
    if env and (outputs or inputs or ignore or time or group or block or classify or classes):
        raise BadConfig("with --env the columns are obs_0, obs_1, ... and action; leave out the options that name them")
    name = name or re.sub(r"[^a-z0-9]+", "-", (env or wanted[0]).lower()).strip("-")[:63] or "slot"
    try:
        checked_name(name)
    except ValueError as error:
        raise BadConfig(f"--name: {error}") from None
    settings = {"decimal": decimal, "encoding": encoding, "time_format": time_format, "missing": _names(missing)}
    layout = Document(Path("options"), {**settings, "columns": _names(columns)}, {}).validate(Layout)
    if env:
        from interlock.daemon.drafting.from_env import draft_from_env

        draft = draft_from_env(name, env, data or [], policy, layout)
    else:
        named = _names(inputs), _names(ignore)
        draft = draft_from_tables(
            name, Request(data or [], wanted, *named, time, group, _names(classes), classify, block, layout)
        )
    draft.inputs = with_bounds(draft.inputs, ranges or (), "--range")
    draft.outputs = with_bounds(draft.outputs, limits or (), "--limits")
    slot_file = write_site(folder, name, draft)

    for line in (f"Wrote {slot_file}, with {len(draft.inputs)} inputs.", *draft.notes):
        typer.echo(inert(line))
    if unfilled := draft.unfilled:
        listed = ", ".join(unfilled[:12]) + (f" and {len(unfilled) - 12} more" if len(unfilled) > 12 else "")
        typer.echo(inert(f"Replace each {FILL_IN} in it: {listed}."))
        typer.echo("Data cannot tell a sensor's range or the hardware's limits. The slot is refused until then.")
    for problem in [] if unfilled else problems(slot_file):
        typer.secho(inert(f"Still to mend: {problem}"), fg="yellow")
    typer.echo(inert(f"Then: interlock check {shlex.quote(str(slot_file))} CANDIDATE"))
