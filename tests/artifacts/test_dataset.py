import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from interlock.artifacts import probes
from interlock.artifacts.dataset import Dataset, Table
from interlock.artifacts.dataset import table as dataset_table
from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.artifacts.slot import Slot
from interlock.artifacts.tables import column_names, read_columns
from interlock.controller.signature import Box


def rows(count, seed, **more):
    return dict(zip("aby", np.random.default_rng(seed).uniform(-1, 1, (3, count)), strict=True)) | more


def joined(*tables):
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def part(table, which):
    return {name: cells[which] for name, cells in table.items()}


@pytest.fixture
def save(tmp_path):
    def write(name, columns):
        path = tmp_path / name
        if path.suffix == ".npz":
            np.savez(path, **columns)
        else:
            (pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(pa.table(columns), path)
        return path

    return write


def dataset(rehearsal=False, **data):
    inputs = [{"name": name, "range": [-5, 5], "regime": [-1, 1]} for name in "ab"]
    return Dataset(Slot(name="s", inputs=inputs, outputs=[{"name": "y", "limits": [-9, 9]}], data=data), rehearsal)


def test_the_digest_is_of_the_rows_not_of_the_file(save):
    table = rows(200, 0)
    narrow = {name: table[name][::-1].astype(np.float32) for name in "yba"} | {"note": np.arange(200)}
    files = [save("one.csv", table), save("two.parquet", narrow), save("three.npz", table), save("four.csv", narrow)]
    assert len({dataset(holdout=file).holdout.digest for file in files}) == 1
    swapped = table | {"y": table["y"][::-1]}
    others = [save("less.csv", part(table, slice(1, None))), save("swapped.csv", swapped), files[0]]
    assert len({dataset(holdout=file).holdout.digest for file in others}) == 3


def test_a_kept_dataset_reads_a_file_again_only_when_it_changes(save):
    data = dataset(holdout=save("h.csv", rows(50, 0)))
    assert data.holdout is data.holdout
    save("h.csv", rows(60, 1))
    assert len(data.holdout) == 60


def test_a_rehearsal_never_opens_the_holdout_if_there_is_a_validation_table(save, tmp_path):
    data = dataset(True, holdout=tmp_path / "sealed.csv", validation=save("v.csv", rows(40, 0)))
    assert (data.scored_on, len(data.holdout), data.review()) == ("validation", 40, [])
    assert dataset(True, holdout=tmp_path / "v.csv").scored_on == "holdout"


@pytest.mark.parametrize(("bad", "missing", "kept"), [(5, {}, 95), (6, {}, None), (20, 0.2, 80), (1, 0, None)])
def test_bad_readings_are_dropped_and_counted_up_to_the_stated_share(save, bad, missing, kept):
    table = rows(100, 0)
    table["b"] = np.where(
        np.arange(100) < bad, np.resize(["Bad", "I/O Timeout", "", "1e99"], 100), table["b"].astype(str)
    )
    data = dataset(holdout=save("h.csv", table), missing=missing)
    if kept:
        assert (len(data.holdout), data.holdout.dropped) == (kept, bad)
    else:
        with pytest.raises(BadEnvironment, match=f"{bad} of 100 rows .* most often in 'b'"):
            _ = data.holdout


def test_a_fault_is_blamed_on_whoever_brought_the_table(save, tmp_path):
    empty = save("empty.csv", rows(0, 0))
    assert "has no rows" in dataset(train=empty).review()[0]
    with pytest.raises(BadEnvironment, match="has no rows"):
        dataset(train=empty).write_training(tmp_path / "out")
    with pytest.raises(BadCandidate, match=r"training table empty\.csv: has no rows"):
        dataset(train=save("t.csv", rows(9, 0))).write_training(tmp_path / "out", own=empty)


def test_rows_are_put_in_order_of_group_and_time(save):
    table = rows(4, 0, unit=np.array(["x", "y", "X", "y"]), t=np.array([2, 9, 1, 3]))
    holdout = dataset(holdout=save("h.csv", table), group="unit", time="t").holdout
    assert sorted(holdout.time.reshape(2, 2).tolist()) == [[1, 2], [3, 9]]
    assert holdout.starts.tolist() == [True, False, True, False]


def test_a_table_on_disk_streams_the_same_rows(monkeypatch):
    monkeypatch.setattr(dataset_table, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(dataset_table, "CHUNK_CELLS", 1)
    x = np.arange(6000, dtype=np.float32).reshape(-1, 2)
    table = Table.of(x, groups=np.arange(3000) // 700)
    assert np.array_equal(np.vstack([chunk.x for chunk, _ in table.chunks()]), x)
    assert np.flatnonzero(table.starts).tolist() == [0, 700, 1400, 2100, 2800]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_the_recipe_gets_a_clean_file_in_the_slots_format(save, tmp_path, suffix):
    own = tmp_path / "own.txt"
    own.write_text("Export\nA;spare;B;Y\n" + "".join(f"0,1;{at},5;{at};{at}\n" for at in range(30)) + "Bad;1;1;1\n")
    data = dataset(train=save(f"t.{suffix}", rows(9, 0)))
    path = data.write_training(tmp_path / "out", own)
    assert (path.name, column_names(path)) == (f"train.{suffix}", ["a", "spare", "b", "y"])
    plain = read_columns(path, ["a", "spare", "b", "y"])
    assert [cells[-1] for cells in plain.values()] == [0.1, 29.5, 29, 29]
    altered = read_columns(data.write_training(tmp_path / "control", own, altered=True), ["b", "y"])
    assert np.array_equal(altered["b"], plain["b"])
    assert (altered["y"] != plain["y"]).mean() > 0.8
    if suffix == "csv":
        assert np.loadtxt(path, delimiter=",", skiprows=1).shape == (30, 4)


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_vectors_and_class_indexes_reach_the_recipe_as_they_were(save, tmp_path, suffix):
    obs, push = np.arange(8, dtype=np.float32).reshape(4, 2), np.array([0, 1, 1, 0])
    train = save(f"t.{suffix}", {"obs": obs if suffix == "npz" else list(obs), "push": push})
    inputs, outputs = [{"name": "obs", "count": 2, "range": [0, 9]}], [{"name": "push", "classes": ["left", "right"]}]
    path = Dataset(
        Slot(name="s", task="classification", data={"train": train}, inputs=inputs, outputs=outputs)
    ).write_training(tmp_path / "o")
    written = np.load(path) if suffix == "npz" else pq.read_table(path).to_pydict()
    assert np.array_equal(written["obs"], obs)
    assert np.asarray(written["push"]).dtype == push.dtype


@pytest.mark.parametrize("output", [{"name": "y"}, {"name": "y", "count": 1}])
def test_npz_arrays_keep_their_shapes(save, tmp_path, output):
    arrays = {"image": np.arange(12.0).reshape(3, 2, 2), "y": np.arange(3.0)[:, None]}
    inputs, outputs = [{"name": "image", "count": 4, "range": [0, 20]}], [output | {"limits": [0, 9]}]
    slot = Slot(name="s", inputs=inputs, outputs=outputs, data={"train": save("t.npz", arrays)})
    np.testing.assert_equal(dict(np.load(Dataset(slot).write_training(tmp_path / "out"))), arrays)


def steady(count, seed):
    """Two rows in five sit at one of some set points, a few of them often and many seldom."""
    points = np.minimum(np.random.default_rng(seed).zipf(1.3, count * 2 // 5), 4999)
    return joined(rows(count * 3 // 5, seed), part(rows(5000, 99), points))


def rounded(count, seed):
    table = rows(count, seed)
    return table | {name: (table[name] * 30).round() / 30 for name in "ab"}


HELD, SEEN = rows(1000, 0), rows(4000, 1)
SOME = part(HELD, slice(50))
TIERS = {
    "apart": (HELD, SEEN, False),
    "a twentieth copied": (HELD, joined(SEEN, SOME), True),
    "copied, in a table that repeats itself": (HELD, joined(SEEN, SOME, SEEN, SOME), True),
    "copied, from a holdout that repeats itself": (joined(HELD, HELD), joined(SEEN, SOME), True),
    "copied with other labels": (HELD, joined(SEEN, SOME | {"y": SOME["y"] + 1}), True),
    "copied and rounded": (HELD, joined(SEEN, {name: cells.round(5) for name, cells in SOME.items()}), True),
    "steady operation": (steady(1000, 0), steady(4000, 1), False),
    "steady, and wholly copied": (steady(1000, 0), joined(steady(4000, 1), steady(1000, 0)), True),
    "coarse sensors": (rounded(1000, 0), rounded(4000, 1), False),
    "coarse sensors, and copied": (rounded(1000, 0), joined(rounded(4000, 1), part(rounded(1000, 0), slice(50))), True),
}


@pytest.mark.parametrize("name", TIERS)
def test_shared_rows_leak_beyond_what_steady_operation_explains(save, name):
    held, seen, leaky = TIERS[name]
    assert bool(dataset(holdout=save("h.npz", held), train=save("t.npz", seen)).review()) == leaky


@pytest.mark.parametrize(
    ("held", "settings", "cause"),
    [
        (lambda t: t % 5 == 0, {}, "next in time"),
        (lambda t: t % 5 == 0, {"gap": 0}, None),
        (lambda t: t // 24 % 5 == 0, {}, None),
        (lambda t: t // 24 % 5 == 0, {"gap": "1h"}, None),
        (lambda t: t // 24 % 5 == 0, {"gap": "2h"}, "less than `data.gap`"),
        (lambda t: t >= 800, {"radius": 0.05}, "within `data.radius`"),
        (lambda t: t >= 800, {"radius": 1e-5}, None),
    ],
)
def test_tiers_are_apart_in_time_and_by_distance(save, held, settings, cause):
    table, held = rows(1000, 0, t=np.arange(1000) * 3600), held(np.arange(1000))
    files = {"holdout": save("h.csv", part(table, held)), "validation": save("v.csv", part(table, ~held))}
    problems = dataset(time="t", **files, **settings).review()
    assert [cause in problem for problem in problems] == ([True] if cause else [])


def test_padding_a_candidates_table_hides_no_leak(save):
    data = dataset(holdout=save("h.npz", joined(HELD, part(HELD, slice(-3, None)))))
    assert data.leaks(save("own.npz", joined(rows(60_000, 1), part(HELD, slice(100)))))
    assert not data.leaks(save("own.npz", rows(60_000, 1)))


def test_clocks_that_start_anew_in_each_file_or_group_are_no_leak(save):
    def files(offset):
        tables = [rows(200, seed, t=np.arange(200), unit=np.full(200, seed * offset)) for seed in (0, 1)]
        return {"holdout": save("h.csv", tables[0]), "train": save("t.csv", tables[1])}

    assert not dataset(time="t", **files(0)).review()
    assert not dataset(time="t", group="unit", gap=5, **files(1)).review()
    assert dataset(time="t", group="unit", gap=5, **files(0)).review()


def test_probes_are_seeded_and_stay_in_their_box(save):
    small, wide = Box.of([(0.1, 0.7), (-3, 2)]), Box.of([(-1, 1)] * 70)
    assert len(np.unique(probes.corners(small, 100), axis=0)) == 4
    assert probes.corners(wide, 9).sum(axis=1)[:2].tolist() == [-70, 70]
    assert small.contains(probes.uniform(small, 500, 3)).all()
    assert np.array_equal(probes.uniform(small, 5, 3), probes.uniform(small, 5, 3))
    data = dataset(train=save("t.csv", rows(20, 0)))
    assert np.isin(probes.typical(data, 50), data.train.x).all()
    assert np.abs(probes.typical(dataset(), 50)).max() <= 1
