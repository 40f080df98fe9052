"""`interlock init`."""

import re
import shlex
from pathlib import Path

import click

from interlock.artifacts.errors import BadConfig
from interlock.daemon.commands import a_path, app
from interlock.daemon.terminal import inert

Texts = tuple[str, ...]

_BOUNDS = "NAME=LOW:HIGH"


def _names(given: Texts) -> list[str]:
    return [name.strip() for text in given for name in text.split(",") if name.strip()]


@app.command()
@click.argument("folder", type=a_path(file_okay=False), metavar="DIR", help="A new site, or one to add to.")
@click.option("--data", type=a_path(), multiple=True, metavar="TABLE", help="Repeat it for several files.")
@click.option("--outputs", multiple=True, metavar="NAMES", help="What the model predicts, with commas.")
@click.option("--inputs", multiple=True, metavar="NAMES", help="In the model's order. Default: the rest.")
@click.option("--ignore", multiple=True, metavar="NAMES", help="Columns that are not inputs.")
@click.option("--name", help="The slot's. Default: that of the first output.")
@click.option("--range", "ranges", multiple=True, metavar=_BOUNDS, help="All that a sensor can report. * names all.")
@click.option("--limits", multiple=True, metavar=_BOUNDS, help="The hardware's limits on an output.")
@click.option("--time", metavar="NAME|none", help="The column that orders the rows.")
@click.option("--group", metavar="NAME|none", help="Each row's shot, unit or episode.")
@click.option("--block", type=click.IntRange(2), help="Rows in a block, where there is no group.")
@click.option("--classify", is_flag=True, help="The output's numbers are classes.")
@click.option("--classes", multiple=True, metavar="NAMES", help="In the order of the model's scores.")
@click.option("--columns", multiple=True, metavar="NAMES", help="Every column, if there is no header.")
@click.option("--decimal", help="The decimal mark, where 1,234 reads both ways.")
@click.option("--encoding", help="Of a text table that is neither UTF-8 nor UTF-16.")
@click.option("--time-format", help="For dates that read both ways: %d/%m/%Y %H:%M.")
@click.option("--missing", multiple=True, metavar="NUMBERS", help="Marks of a bad reading, such as -9999.")
@click.option("--env", help="A Gymnasium id or module:factory, in place of labels.")
@click.option("--policy", type=a_path(exists=True), help="With --env: a candidate to record.")
def init(
    folder: Path,
    data: tuple[Path, ...],
    outputs: Texts,
    inputs: Texts,
    ignore: Texts,
    name: str | None,
    ranges: Texts,
    limits: Texts,
    time: str | None,
    group: str | None,
    block: int | None,
    classify: bool,
    classes: Texts,
    columns: Texts,
    decimal: str | None,
    encoding: str | None,
    time_format: str | None,
    missing: Texts,
    env: str | None,
    policy: Path | None,
) -> None:
    """Draft a site and a slot, from a table or a simulator."""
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

        draft = draft_from_env(name, env, list(data), policy, layout)
    else:
        named = _names(inputs), _names(ignore)
        draft = draft_from_tables(
            name, Request(list(data), wanted, *named, time, group, _names(classes), classify, block, layout)
        )
    draft.inputs = with_bounds(draft.inputs, ranges, "--range")
    draft.outputs = with_bounds(draft.outputs, limits, "--limits")
    slot_file = write_site(folder, name, draft)

    for line in (f"Wrote {slot_file}, with {len(draft.inputs)} inputs.", *draft.notes):
        click.echo(inert(line))
    if unfilled := draft.unfilled:
        listed = ", ".join(unfilled[:12]) + (f" and {len(unfilled) - 12} more" if len(unfilled) > 12 else "")
        click.echo(inert(f"Replace each {FILL_IN} in it: {listed}."))
        click.echo("Data cannot tell a sensor's range or the hardware's limits. The slot is refused until then.")
    for problem in [] if unfilled else problems(slot_file):
        click.secho(inert(f"Still to mend: {problem}"), fg="yellow")
    click.echo(inert(f"Then: interlock check {shlex.quote(str(slot_file))} CANDIDATE"))
