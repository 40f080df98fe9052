import bz2
import csv
import gzip
import io
import os
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from interlock.artifacts.data_policy import Layout
from interlock.artifacts.tables import BadTable, TableFile, column_names, read_columns
from interlock.artifacts.tables import text as tables_text

CLEAN = {"flow": [1.5, -0.25, 1234.5], "power": [10.0, 20.0, 30.0]}
SAVED = {
    "clean": "flow,power\n1.5,10\n-0.25,20\n1234.5,30\n",
    "other order and case, extra column": "POWER,note,Flow\n10,a,1.5\n20,b,-0.25\n30,c,1234.5",
    "title rows": "Plant export, unit 3\n\nflow,power\n1.5,10\n-0.25,20\n1234.5,30\n",
    "padded title": "flow,\nflow,power\n1.5,10\n-0.25,20\n1234.5,30\n",
    "semicolons and decimal commas": "flow;power\r\n1,5;10\r\n-0,25;20\r\n1.234,5;30\r\n",
    "quoted decimal commas": 'flow,power\n"1,5",10\n"-0,25",20\n"1234,5",30\n',
    "quoted thousands": 'flow,power\n1.5,10\n-0.25,20\n"1,234.5",30\n',
    "BOM and old Mac line ends": "\ufeffflow,power\r1.5,10\r-0.25,20\r1234.5,30\r",
    "runs of spaces": "  flow    power \n  1.5  10  \n-0.25 \t 20\n1234.5 30\n",
    "tabs": "flow\tpower\n1.5\t10\n-0.25\t20\n1234.5\t30\n",
    "spaces after commas": "flow , power\n 1.5, 10\n\u22120.25, 20\n1234.5 ,30\n",
    "empty rows": "flow,power\n\n1.5,10\n,\n-0.25,20\n  \n1234.5,30\n\n",
    "trailing separator": "flow,power\n1.5,10,\n-0.25,20,\n1234.5,30,\n",
    "savetxt header": "# flow power\n1.5e0 1e1\n-2.5e-1 2e1\n1.2345e3 3e1\n",
    "units in the header": "Flow (kg/s),Power [MW]\n1.5,10\n(0.25),20\n1234.5,30\n",
    "totals at the foot": "tag,flow,power\na,1.5,10\nb,0.25-,20\nc,1234.5,30\nTotal,1235.75,60\n",
    "a note over two lines": 'flow,note,power\n1.5,"a,\nb",10\n-0.25,,20\n1234.5,c,30\n',
    "a line of units": "flow,power\n1e19/m3,-\n1.5,10\n-0.25,20\n1234.5,30\n",
    "R's write.table": '"flow" "power"\n"7" 1.5 10\n"2" -0.25 20\n"c" 1234.5 30\n',
    "R's write.table, unquoted": "flow\tpower\n1\t1.5\t10\n2\t-0.25\t20\n3\t1234.5\t30\n",
    "R's write.csv": '"","flow","power"\n"1",1.5,10\n"2",-0.25,20\n"3",1234.5,30\n',
    "R's write.csv2": '"";"flow";"power"\n"1";1,5;10\n"2";-0,25;20\n"3";1234,5;30\n',
    "printed by pandas": "     flow  power\n0    1.50     10\n1   -0.25     20\n2 1234.50     30",
    "Fortran": "  flow  power\n  0.15D+01  1.0d1\n -2.5D-01  0.2D+02\n  1.2345D+03  0.3+002\n",
    "UTF-16": "flow\tpower\r\n1.5\t10\r\n-0.25\t20\r\n1234.5\t30\r\n".encode("utf-16"),
}


def read(tmp_path, content, names=("flow", "power"), file="table.csv", kinds=None, **layout):
    path = tmp_path / file
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return {
        name: list(cells) for name, cells in read_columns(path, names, kinds=kinds, layout=Layout(**layout)).items()
    }


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(tables_text, "BLOCK_CHARACTERS", block)
    assert read(tmp_path, SAVED[form]) == CLEAN


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ('flow,power\n"7,731",1\n', "set `decimal`"),
        ("flow;power\n0,5;7.731\n", "set `decimal`"),
        ("flow;power\n0,5;7731.5\n", "mixes decimal"),
        ("flow,power\n7731,5,10\n2,5,20\n", "2 names in its header"),
        ("flow,Flow ,flow,power\n7731,2,3,4\n", "2 columns named 'flow'"),
        ("flow,powr\n7731,2\n", "no column 'power'; is 'powr' meant"),
        ("7731,2\n3,4\n", "list the names in order under `columns`"),
        ("flow power\n7731 5 10\n2 5 20\n9 5 30\n", "row names too"),
        ('"flow","power"\n"7731","5","10"\n"2","5","20"\n', "row names too"),
        ("d\xe9bit,power\n7731,2\n".encode("cp1252"), "set `encoding`"),
        (gzip.compress(SAVED["clean"].encode(), mtime=0), "name in .gz"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("flow,power\n" + "7731" * 300_000, "a line of more than"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_or_wrong_is_named_and_no_cell_is_quoted(tmp_path, content, cause):
    with pytest.raises(BadTable, match=cause) as caught:
        read(tmp_path, content)
    assert "731" not in str(caught.value).replace(str(tmp_path), "")


def test_the_layout_settles_what_the_file_cannot(tmp_path):
    assert read(tmp_path, "flow;power\n1,234;1\n", decimal=",")["flow"] == [1.234]
    assert read(tmp_path, "flow;power\n1,234;1\n", decimal=".")["flow"] == [1234]
    assert read(tmp_path, "d\xe9bit\n1\n".encode("cp1252"), ["d\xe9bit"], encoding="cp1252") == {"d\xe9bit": [1]}
    bare = "1 1.5  10  \n2 -0.25  20  \n3 1234.5  30  \n"
    assert read(tmp_path, bare, columns=["unit", "flow", "power"]) == CLEAN
    assert read(tmp_path, SAVED["clean"], columns=["power", "flow"]) == CLEAN
    with pytest.raises(BadTable, match="3 cells in most rows, but `columns` lists 2"):
        read(tmp_path, bare, columns=["flow", "power"])


@pytest.mark.parametrize(("file", "pack"), [("t.csv.gz", gzip.compress), ("T.TSV.BZ2", bz2.compress)])
def test_compressed_text_is_read_unless_it_is_cut_short_or_unpacks_too_far(tmp_path, monkeypatch, file, pack):
    assert read(tmp_path, pack(SAVED["UTF-16"]), file=file) == CLEAN
    padded = pack(SAVED["clean"].encode() + b"\n" * 2000)
    with pytest.raises(BadTable, match="cut short"):
        read(tmp_path, padded[:-5], file=file)
    monkeypatch.setattr(tables_text, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(BadTable, match="unpacks to more than"):
        read(tmp_path, padded, file=file)


def test_words_mean_the_same_in_every_block(tmp_path, monkeypatch):
    monkeypatch.setattr(tables_text, "BLOCK_CHARACTERS", 1)
    columns = read(tmp_path, "flow,power\n" + "Bad,1\nTRUE,2\nBad,Bad\n,3\n,\n" * 2)
    np.testing.assert_array_equal(columns["flow"], [np.nan, 1, np.nan, np.nan] * 2)
    np.testing.assert_array_equal(columns["power"], [1, 2, np.nan, 3] * 2)


def test_bad_readings_and_ragged_rows_become_nan(tmp_path):
    content = "flow,power\n1,Bad\nI/O Timeout,2\n,3\n-9999,4\n5,5\n6,6\n7\n"
    columns = read(tmp_path, content, missing=["-9999"])
    np.testing.assert_array_equal(columns["flow"], [1, np.nan, np.nan, np.nan, 5, 6, np.nan])
    np.testing.assert_array_equal(columns["power"], [np.nan, 2, 3, 4, 5, 6, np.nan])


@pytest.mark.parametrize(
    "stamp",
    [
        "2024-03-14 15:00:00",
        "2024-03-14T16:00:00+01:00",
        "2024-03-14T15:00:00.000Z",
        "14-Mar-2024 15:00:00",
        "14-Mar-24 15:00:00.000",
        "14.03.2024 15:00",
        "14/03/2024 15:00",
        "3/14/2024 3:00:00 PM",
        "1710428400",
        "1710428400000",
    ],
)
@pytest.mark.parametrize("form", ["at,flow\n{},1\n", " at  flow\n {}  1\n", '"flow" "at"\n"1" 1 {}\n'])
def test_timestamps_become_seconds(tmp_path, stamp, form):
    assert read(tmp_path, form.format(stamp), ["at", "flow"], kinds={"at": "time"}) == {"at": [1710428400], "flow": [1]}


def test_a_date_and_a_time_under_two_names_stay_two_columns(tmp_path):
    assert read(tmp_path, "date time flow\n2024-03-14 15:00:00 1\n", ["flow"]) == {"flow": [1]}


@pytest.mark.parametrize(
    ("header", "cells", "seconds"),
    [
        ("at", [45365.625, 45365.66666667, 45365.70833333], [1710428400, 1710432000, 1710435600]),
        ("at", [45365.625, 45365.62569444, 45365.62638889], [1710428400, 1710428460, 1710428520]),
        ("at (d)", [45365.625, 45366.625], [1710428400, 1710514800]),
        ("at (d)", [0, 1], [0, 86400]),
        ("at [ms]", [0, 250], [0, 0.25]),
        ("at", ["ms", 0, 250], [0, 0.25]),
        ("at (s)", [45365.625, 45365.66666667], [45365.625, 45365.66666667]),
        ("at", [45365, 45365.04, 45365.08], [45365, 45365.04, 45365.08]),
        ("at", [45365, 45366], [45365, 45366]),
    ],
)
def test_serial_dates_and_stated_units_become_seconds(tmp_path, header, cells, seconds):
    content = f"{header},flow\n" + "".join(f"{cell},{cell}\n" for cell in cells)
    assert read(tmp_path, content, ["at"], kinds={"at": "time"})["at"] == pytest.approx(seconds, abs=1e-3, rel=0)


def test_a_date_with_two_readings_needs_its_format(tmp_path):
    content, options = "at,flow\n01/02/1970,1\n", {"names": ["at"], "kinds": {"at": "time"}}
    with pytest.raises(BadTable, match="day first or month first"):
        read(tmp_path, content, **options)
    assert read(tmp_path, content, time_format="%m/%d/%Y", **options) == {"at": [86400]}


def test_a_class_is_given_by_name_or_by_index_unless_names_are_numbers(tmp_path):
    content = "y,flow\nWorn,1\n0,1\n2.0,1\n3,1\n"
    named, numbered = (read(tmp_path, content, ["y"], kinds={"y": k})["y"] for k in (("ok", "worn", "x"), ("2", "3")))
    np.testing.assert_array_equal(named, [1, 0, 2, np.nan])
    np.testing.assert_array_equal(numbered, [np.nan, np.nan, 0, 1])


def test_vectors_and_records_in_binary_tables_are_columns(tmp_path):
    obs = np.arange(6.0).reshape(3, 2)
    np.savez(tmp_path / "c.npz", obs=obs.astype(">f4"), version=1)
    np.savez_compressed(tmp_path / "f.npz", obs=np.asfortranarray(obs))
    np.savez(tmp_path / "r.npz", rows=np.rec.fromarrays(obs.T, names="obs_0,obs_1"))
    pq.write_table(pa.table({"obs": obs.tolist()}), tmp_path / "l.parquet")
    for path in tmp_path.iterdir():
        assert column_names(path) == ["obs_0", "obs_1"]
        assert {k: list(v) for k, v in read_columns(path, ["obs_1"], ["absent"]).items()} == {"obs_1": [1, 3, 5]}


def test_names_are_found_under_a_title_when_none_is_known(tmp_path):
    for form in ("title rows", "semicolons and decimal commas", "runs of spaces", "trailing separator"):
        (tmp_path / "t.csv").write_text(SAVED[form])
        assert column_names(tmp_path / "t.csv") == ["flow", "power"]


def test_pickles_pipes_and_damaged_files_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", flow=np.array([{}], dtype=object))
    np.savez(tmp_path / "uneven.npz", flow=np.zeros(2), power=np.zeros(3))
    os.mkfifo(tmp_path / "pipe.csv")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    causes = {"objects.npz": "never unpickled", "uneven.npz": "different lengths", "pipe.csv": "not a file"}
    for name, cause in (causes | {"cut.parquet": "cut short", "gone.csv": "No such", "a.xlsx": "as CSV"}).items():
        with pytest.raises(BadTable, match=cause):
            read_columns(tmp_path / name, ["flow"], ["power"])


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"shape": (10**12,)}, "cells, which is the limit"),
        ({"shape": (5, 10**9)}, "more than 20,000 columns"),
        ({"shape": (10**9,), "fortran_order": True}, "GiB to unpack"),
    ],
)
def test_a_table_past_the_size_limit_is_refused_unread(tmp_path, header, cause):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("flow.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False} | header)
    with pytest.raises(BadTable, match=cause):
        read_columns(tmp_path / "huge.npz", ["flow"])


def test_text_is_refused_once_it_passes_the_size_limit(tmp_path):
    (tmp_path / "t.csv").write_text(SAVED["clean"])
    assert list(TableFile(tmp_path / "t.csv", list(CLEAN), max_cells=6).batches())
    with pytest.raises(BadTable, match="more than 5 cells"):
        list(TableFile(tmp_path / "t.csv", list(CLEAN), max_cells=5).batches())


@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1), st.sampled_from(",;\t| ")
)
def test_any_numbers_read_back_exactly(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("flow", "power"), *rows])
    assert list(zip(*read(tmp_path_factory.getbasetemp(), text.getvalue()).values(), strict=True)) == rows


@given(st.text('flowper,;\t "\n\r#.-1905e\0', max_size=60), st.sampled_from(["", "flow,power\n", "flow;power\n1;2\n"]))
def test_any_text_is_read_or_refused(tmp_path_factory, text, start):
    try:
        columns = read(tmp_path_factory.getbasetemp(), start + text)
    except BadTable:
        return
    assert len(columns["flow"]) == len(columns["power"])
