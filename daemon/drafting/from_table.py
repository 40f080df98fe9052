"""A slot drafted from labelled tables: its columns, its regime, a split, and a threshold to start from."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from interlock.artifacts.data_policy import Layout
from interlock.artifacts.errors import BadConfig
from interlock.artifacts.tables import BadTable, Format, Kind, TableFile, column_names, table_format
from interlock.artifacts.tables.source import folded, without_unit
from interlock.artifacts.tables.times import stated_unit
from interlock.artifacts.tables.writing import with_vectors, write_table
from interlock.controller.signature import LARGEST, Floats, Mask
from interlock.daemon.drafting.draft import Column, Draft, covering, is_vector, vector_of
from interlock.daemon.drafting.split import TIERS, by_blocks, by_groups, least_gap
from interlock.gates.statistics.blocks import Blocks

TIME_NAMES = ("time", "timestamp", "time_stamp", "datetime", "date_time", "date")
GROUP_NAMES = ("shot", "unit", "episode", "run", "group", "shot_id", "unit_id", "episode_id", "run_id")
MAX_CLASSES = 1000
HEADROOM, CONFIDENCE = 1.2, 0.99


@dataclass(frozen=True)
class Request:
    """What the user said about the tables. `time` and `group` may be "none"; left out, they are found by name."""

    tables: Sequence[Path]
    outputs: Sequence[str]
    inputs: Sequence[str]
    ignore: Sequence[str]
    time: str | None
    group: str | None
    classes: Sequence[str]
    classify: bool
    block: int | None
    layout: Layout


def draft_from_tables(name: str, request: Request) -> Draft:
    try:
        names = column_names(request.tables[0], request.layout, [*request.outputs, *request.inputs])
    except BadTable:  # a name may be misspelt, or stand for a vector
        names = column_names(request.tables[0], request.layout)
    outputs, ignored = resolve(request.outputs, names, "--outputs"), resolve(request.ignore, names, "--ignore")
    chosen = resolve(request.inputs, names, "--inputs")
    free = [each for each in names if each not in (*outputs, *ignored, *chosen)]
    time = _key(request.time, TIME_NAMES, names, free, "--time")
    group = _key(request.group, GROUP_NAMES, names, free, "--group")
    if both := set(outputs) & {*chosen, time, group}:
        raise BadConfig(f"{both.pop()} is an output, so it cannot be an input, the time or the group too")
    inputs = chosen or [each for each in free if each not in (time, group)]
    classes = _classes(request, outputs)
    keys: dict[str | None, Kind] = {time: "time", group: "label", outputs[0] if classes else None: classes}
    kinds = {key: kind for key, kind in keys.items() if key and key not in inputs}
    values, cells = _read(request, list(dict.fromkeys([*inputs, *outputs, *kinds])), kinds)

    notes = []
    if not chosen and (words := [each for each in inputs if np.isnan(values[each]).mean() > 0.5]):
        notes.append(f"Left out, as they are mostly not numbers: {', '.join(words)}.")
        inputs = [each for each in inputs if each not in words]
        values = {key: column for key, column in values.items() if key not in words}
    if not inputs:
        raise BadConfig(f"{request.tables[0]}: no column of numbers is left to be an input")
    bad = {key: ~(np.abs(column) < LARGEST) for key, column in values.items()}
    usable = ~np.logical_or.reduce(list(bad.values()))
    if not usable.all():
        worst = max(bad, key=lambda key: bad[key].sum())
        dropped = f"{(~usable).sum():,} of {len(usable):,} rows have a blank or bad reading, most often in {worst}"
        if usable.mean() < 0.5:
            raise BadConfig(f"{dropped}; mend the table, or leave that column out with --ignore")
        notes.append(f"{dropped}. They are left out.")
    values = {key: column[usable] for key, column in values.items()}
    if not request.layout.missing.values:
        _refuse_markers({key: column for key, column in values.items() if key not in kinds})

    clock = values[time] if time else np.arange(usable.sum(), dtype=np.float64)
    tiers, how = by_groups(values[group]) if group else by_blocks(clock, request.block)
    counts = ", ".join(f"{(tiers == index).sum():,} {tier}" for index, tier in enumerate(TIERS))
    notes.append(f"Split {how}{f', on {group or time}' if group or time else ''}: {counts}.")

    spelled = _spellings(list(values))
    written = {spelled[key]: pa.array(column) for key, column in values.items()}
    if time in kinds:  # it was read as seconds, and its name may have kept another unit
        written[spelled[time]] = pa.array(clock / (stated_unit(spelled[time]) or 1))
    if group in kinds:
        written[spelled[group]] = cells[group].filter(pa.array(usable))
    if classes:
        written[spelled[outputs[0]]] = pa.array(classes).take(values[outputs[0]].astype(np.int64))
    suffix = table_format(request.tables[0])
    suffix = "csv" if suffix == "tsv" else suffix
    files = {
        f"data/{name}-{tier}.{suffix}": encoded(pa.table(written).filter(pa.array(tiers == index)), suffix)
        for index, tier in enumerate(TIERS)
    }
    data: dict[str, Any] = {tier: f"../{file}" for tier, file in zip(TIERS, files, strict=True)}
    data |= {key: spelled[column] for key, column in (("time", time), ("group", group)) if column}
    if time and not group:
        data["gap"] = _rounded(0.999 * least_gap(clock, tiers), ROUND_FLOOR)

    # The holdout has no say in the regime or the threshold.
    known = np.isin(tiers, (0, 1))
    x, y = (np.column_stack([values[key][known] for key in keys]) for keys in (inputs, outputs))
    groups = values[group][known] if group else None
    return Draft(
        [Column(spelled[key], covering(column)) for key, column in zip(inputs, x.T, strict=True)],
        [Column(spelled[key], covering(column), classes=classes) for key, column in zip(outputs, y.T, strict=True)],
        data,
        {"accuracy": _threshold(x, y, tiers[known] == 0, groups, [spelled[key] for key in outputs], len(classes))},
        files,
        notes,
    )


def resolve(wanted: Sequence[str], names: Sequence[str], option: str) -> list[str]:
    """The table's own names. `obs` stands for `obs_0`, `obs_1` and so on."""
    found: list[str] = []
    for each in wanted:
        matches = [name for name in names if name == each]
        matches = matches or [name for name in names if folded(each) in (folded(name), folded(without_unit(name)))]
        matches = matches or [name for name in names if folded(vector_of(name)) == folded(each)]
        if not matches:
            raise BadConfig(f"{option}: there is no column {each!r}; the table has {', '.join(names[:40])}")
        found += matches
    return list(dict.fromkeys(found))


def encoded(table: pa.Table, form: Format) -> bytes:
    """In NPZ, `obs_0`, `obs_1`, ... go back to being `obs`."""
    if form == "npz":
        runs = {vector: list(names) for vector, names in groupby(table.column_names, vector_of)}
        table = with_vectors(table, {k: v for k, v in runs.items() if is_vector(v) and k not in table.column_names})
    write_table(table, file := io.BytesIO(), form)
    return file.getvalue()


def _refuse_markers(columns: Mapping[str, Floats]) -> None:
    """A row of nines far from every other reading would stretch the regime, and be learnt from."""
    for name, column in columns.items():
        for end in (column.min(), column.max()):
            rest = column[column != end]
            if re.fullmatch(r"-?9{3,}(\.9+)?", f"{end:.7g}") and len(rest) and abs(rest - end).min() > np.ptp(rest):
                raise BadConfig(
                    f"{name} holds {end:.7g}, far from its other readings; give `--missing {end:.7g}` if that marks a "
                    "bad reading, or `--missing none` if it is real"
                )


def _key(given: str | None, usual: Sequence[str], names: Sequence[str], free: Sequence[str], option: str) -> str | None:
    if given is None:
        return next((name for name in free if folded(without_unit(name)) in usual), None)
    return None if given.lower() == "none" else resolve([given], names, option)[0]


def _spellings(names: Sequence[str]) -> dict[str, str]:
    """`Flow (kg/s)` becomes `Flow`, which rules can name, unless that would make two names one."""
    short = [without_unit(name) or name for name in names]
    return dict(zip(names, short if len(set(map(folded, short))) == len(names) else names, strict=True))


def _read(
    request: Request, names: Sequence[str], kinds: Mapping[str, Kind]
) -> tuple[dict[str, Floats], dict[str, pa.ChunkedArray]]:
    """Each column as numbers, and the labels as text too."""
    numbers: dict[str, list[Floats]] = {name: [] for name in names}
    texts: dict[str, list[pa.Array]] = {name: [] for name, kind in kinds.items() if kind == "label"}
    for path in request.tables:
        file = TableFile(path, names, kinds=kinds, layout=request.layout)
        for values, cells in file.batches_with_cells(list(dict.fromkeys(file.found.values()))):
            for name in names:
                numbers[name].append(values[name])
            for name in texts:
                texts[name].append(cells[file.found[name]].cast(pa.string()))
    if not numbers[names[0]]:
        raise BadConfig(f"{request.tables[0]}: has no rows")
    return (
        {name: np.concatenate(parts) for name, parts in numbers.items()},
        {name: pa.chunked_array(parts) for name, parts in texts.items()},
    )


def _classes(request: Request, outputs: Sequence[str]) -> tuple[str, ...]:
    """An output that holds words is a class. Numbers are classes only on the user's word."""
    name = outputs[0]
    if not (request.classes or request.classify or _holds_words(request, name)):
        return ()
    if len(outputs) > 1:
        raise BadConfig(f"--outputs: {name} is a class, and a classifier has one output")
    if request.classes:
        return tuple(request.classes)
    codes, cells = _read(request, [name], {name: "label"})
    distinct, first = np.unique(codes[name], return_index=True)
    labels = [cells[name][int(at)].as_py().strip() for at in first[np.isfinite(distinct)][: MAX_CLASSES + 1]]
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise BadConfig(f"--outputs: a class takes from 2 to {MAX_CLASSES} different values, and {name} does not")
    return tuple(labels if all(label.lstrip("-")[:1].isdigit() for label in labels) else sorted(labels))


def _holds_words(request: Request, name: str) -> bool:
    file = TableFile(request.tables[0], [name], kinds={name: "label"}, layout=request.layout)
    cells = (cells[file.found[name]].cast(pa.string()) for _, cells in file.batches_with_cells([file.found[name]]))
    return not any(pc.any(pc.match_substring_regex(part, r"^\s*[-+\x{2212}]?[.,]?\d")).as_py() for part in cells)


def _threshold(
    x: Floats, y: Floats, trains: Mask, groups: Floats | None, names: Sequence[str], classes: int
) -> tuple[dict[str, Any], str]:
    """What a least-squares fit to the training rows would be held to, on the validation rows, with some room."""
    spread = x.std(axis=0)
    design = np.column_stack([(x - x.mean(axis=0)) / np.where(spread > 0, spread, 1), np.ones(len(x))])
    targets = np.equal(y, np.arange(classes)).astype(np.float64) if classes else y
    fitted = design[~trains] @ np.linalg.lstsq(design[trains], targets[trains], rcond=1e-6)[0]
    units = None if groups is None else np.unique(groups[~trains], return_inverse=True)[1]
    about = f"A suggestion: {HEADROOM:g} times the bound on a linear fit's error. Set what the machine needs."
    if classes:
        error = Blocks.of_rows(fitted.argmax(axis=1) != y[~trains, 0], units).proportion(CONFIDENCE).high
        return {"max_error_rate": _rounded(min(HEADROOM * error, 0.95), ROUND_CEILING)}, about
    limits = {}
    for name, errors, deviation in zip(names, (fitted - y[~trains]).T, y.std(axis=0), strict=True):
        bound = Blocks.of_rows(errors**2, units).bootstrap(CONFIDENCE).root().high
        limits[name] = _rounded(float(np.clip(HEADROOM * bound, 0.01 * deviation, deviation)) or 1e-6, ROUND_CEILING)
    return {"max_rmse": limits}, about


def _rounded(value: float, direction: str) -> float:
    return float(Context(prec=2, rounding=direction).create_decimal(repr(float(value))))
