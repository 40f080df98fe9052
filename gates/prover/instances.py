"""Reads a table of properties to verify."""

import csv
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path

from interlock.artifacts.errors import BadConfig

COLUMNS = ("onnx", "vnnlib", "timeout_s")


@dataclass(frozen=True)
class Instance:
    """The two paths are as they were written, and are relative to `folder`."""

    folder: Path
    onnx: str
    vnnlib: str
    timeout_s: float


def read_instances(path: Path) -> list[Instance]:
    """VNN-COMP's own tables have no header, and give the three columns in order."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        separator = max(",;\t", key=text.count)
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadConfig(f"{path}: this is not a CSV file in UTF-8 ({error})") from None
    places = [0, 1, 2]
    for index, (_, cells) in enumerate(rows):
        if set(COLUMNS) & set(header := [cell.casefold() for cell in cells]):
            if any(header.count(name) != 1 for name in COLUMNS):
                raise BadConfig(f"{path}: the header must name {', '.join(COLUMNS)} once each, and is {cells}")
            places, rows = [header.index(name) for name in COLUMNS], rows[index + 1 :]
            break
    if not rows:
        raise BadConfig(f"{path}: there are no instances in it")
    instances = []
    for line, cells in rows:
        onnx, vnnlib, timeout = (cells[place] if place < len(cells) else "" for place in places)
        if separator == ";" and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", timeout):
            raise BadConfig(f"{path}, line {line}: the point in {timeout} may mark thousands; write it another way")
        try:
            seconds = float(timeout if separator == "," else timeout.replace(",", "."))
        except ValueError:
            seconds = math.nan
        if not (onnx and vnnlib and 0 < seconds < math.inf) or "\0" in onnx + vnnlib:
            raise BadConfig(f"{path}, line {line}: expected two paths and a positive timeout_s, and found {cells}")
        instances.append(Instance(path.parent, onnx, vnnlib, seconds))
    return instances
