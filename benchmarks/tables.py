"""Reading a simulated table of twelve columns as a holdout, against bare pyarrow in the same run.

Interlock's side also converts the rows to float32, drops the bad ones and hashes the rest. Pyarrow is told the
separator and the decimal mark. Times are CPU time on one thread, and the best of the repeats.

    python benchmarks/tables.py [--rows 1000000] [--repeats 3]
"""

import argparse
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from interlock.artifacts.dataset import Dataset
from interlock.artifacts.slot import Slot

NAMES = [*(f"x_{index}" for index in range(10)), "y_0", "y_1"]


def forms(folder: Path, rows: int) -> Iterator[tuple[str, Path, Callable[[], object]]]:
    """Each form's name, its file, and the floor."""
    random = np.random.default_rng(0)
    table = pa.table({name: random.normal(0, 10, rows).round(4) for name in NAMES})
    pq.write_table(table, path := folder / "table.parquet")
    yield "Parquet", path, partial(pq.read_table, path, use_threads=False)

    clean, path = folder / "clean.csv", folder / "table.csv"
    bare = partial(csv.read_csv, read_options=csv.ReadOptions(use_threads=False))
    write = partial(csv.write_csv, write_options=csv.WriteOptions(quoting_style="none"))
    write(table, clean)
    yield "CSV", clean, partial(bare, clean)
    write(table.add_column(0, "time", pa.array(np.datetime64("2026-01-01T00:00:00") + np.arange(rows))), path)
    yield "CSV with timestamps", path, partial(bare, path)
    marks = pa.array(random.choice(["", "Bad"], rows))
    write(table.set_column(0, "x_0", pc.if_else(random.random(rows) < 0.001, marks, table[0].cast(pa.string()))), path)
    yield "CSV with 0.1% of rows blank or `Bad`", path, partial(bare, path)
    path.write_text(clean.read_text().replace(",", ";").replace(".", ","))
    options = {
        "parse_options": csv.ParseOptions(delimiter=";"),
        "convert_options": csv.ConvertOptions(decimal_point=","),
    }
    yield "semicolons and decimal commas", path, partial(bare, path, **options)
    path.write_text(clean.read_text().replace(",", "  "))
    yield "runs of spaces (pyarrow cannot, and reads the CSV)", path, partial(bare, clean)


def read_holdout(path: Path, timed: bool, rows: int) -> None:
    fields = {
        "name": "simulated",
        "inputs": [{"name": "x", "count": 10, "range": [-99, 99]}],
        "outputs": [{"name": "y", "count": 2, "limits": [-99, 99]}],
        "data": {"holdout": path, "time": "time" if timed else None},
    }
    table = Dataset(Slot.model_validate(fields)).holdout
    assert len(table) + table.dropped == rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| table | pyarrow | Interlock | ratio |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, path, floor in forms(Path(folder), options.rows):
            bare, ours = (
                min(timeit.repeat(job, timer=time.process_time, repeat=options.repeats, number=1))
                for job in (floor, partial(read_holdout, path, "timestamps" in name, options.rows))
            )
            print(f"| {name} | {bare:.2f} s | {ours:.2f} s | {ours / bare:.1f} |")


if __name__ == "__main__":
    main()
