import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interlock.controller import traffic
from interlock.controller.signature import Input, Output, Signature
from interlock.controller.traffic import BINARY, JSON, BadTraffic, Batch, decode

SIGNATURE = Signature("regression", (Input("a", (0, 1)), Input("b", (0, 1))), (Output("y", (0, 1)),))
STEPS = {"stream": "s", "step": [1, 2], "inputs": [[0, 1], [None, 0.5]], "acted": [[1], [0]]}


def full(rows=3):
    cells = np.random.default_rng(0).random((rows, 2), dtype=np.float32)
    cells[0, 0] = np.nan
    one, flag = cells[:, :1], cells[:, 1] > 0.5
    seconds = cells[:, 1]
    return Batch(
        "run-1", np.arange(rows), cells, one, flag, "abc", one, one, ("contacts",), seconds, seconds, flag, flag, one,
        np.arange(rows) + 1.7e9,
    )  # fmt: skip


@pytest.mark.parametrize("form", [BINARY, JSON + "; charset=utf-8"])
@pytest.mark.parametrize("batch", [full(), Batch("s", np.array([7, 2]), measured=np.ones((2, 1)))])
def test_both_forms_carry_every_column(form, batch):
    body = batch.encode() if form == BINARY else json.dumps(batch.to_json(), allow_nan=False).encode()
    back = decode(body, form, SIGNATURE)
    assert (back.stream, back.model, back.signal_names) == (batch.stream, batch.model, batch.signal_names)
    assert back.columns.keys() == batch.columns.keys()
    for name, column in batch.columns.items():
        np.testing.assert_array_equal(back.columns[name], column)


def test_the_stated_number_of_rows_fits():
    wide = Signature("regression", tuple(Input(f"x{i}", (0, 1)) for i in range(500)), SIGNATURE.outputs)
    rows = traffic.rows_per_batch(wide, signals=1)
    batch = Batch(**vars(full(rows)) | {"inputs": np.zeros((rows, 500))})
    assert len(decode(batch.encode(), BINARY, wide)) == rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stream": None}, "stream is needed"),
        ({"step": [2, 2]}, "must rise"),
        ({"step": [-1, 2]}, "between 0"),
        ({"step": [1.5, 2]}, "whole numbers"),
        ({"step": [1, 10**30]}, "out of range"),
        ({"step": []}, "1 to 65536 rows"),
        ({"inputs": [[0], [1]]}, "1 cells a row, and the slot has 2"),
        ({"inputs": [[0, 1], [1]]}, "differ in length"),
        ({"inputs": [[0, "1"], [1, 1]]}, "must hold numbers"),
        ({"acted": [1, 0]}, "one list for each step"),
        ({"acted": None}, "needs acted"),
        ({"measured": [[1]]}, "measured has 1 rows"),
        ({"hazard": [0, 2]}, "true or false"),
        ({"by_model": [True, False]}, "must name it"),
        ({"model_seconds": [-1, 0]}, "negative"),
        ({"signals": [[1], [1]]}, "signal_names lists 0"),
        ({"signal_names": ["a"]}, "needs a column"),
        ({"hazards": [0, 1]}, "unknown key 'hazards'"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(change, message):
    with pytest.raises(BadTraffic, match=message):
        decode(json.dumps(STEPS | change).encode(), JSON, SIGNATURE)


def test_size_and_type_are_checked_before_parsing():
    with pytest.raises(BadTraffic, match="8 MiB"):
        decode(bytes(traffic.MAX_BYTES + 1), BINARY, SIGNATURE)
    with pytest.raises(BadTraffic, match="Content-Type"):
        decode(b"{}", "text/csv", SIGNATURE)


def test_every_cut_of_a_binary_body_is_refused():
    body = full().encode()
    for end in range(len(body)):
        with pytest.raises(BadTraffic):
            decode(body[:end], BINARY, SIGNATURE)


def test_changed_bytes_raise_nothing_else():
    random = np.random.default_rng(0)
    refused = 0
    for form, body in [(BINARY, full().encode()), (JSON, json.dumps(full().to_json()).encode())] * 3000:
        changed = np.frombuffer(body, np.uint8).copy()
        changed[random.integers(len(body), size=2)] = random.choice(list(b'0123456789-e[]{}",\xff\x00'), 2)
        try:
            decode(changed.tobytes(), form, SIGNATURE)
        except BadTraffic:
            refused += 1
    assert 3000 < refused < 6000


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(list(traffic.COLUMNS)), inner),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.sampled_from([*traffic.COLUMNS, "stream", "model", "signal_names", "rows", "columns"]), VALUES)
def test_any_json_value_under_any_key_raises_nothing_else(key, value):
    header = json.dumps({"stream": "s", "rows": 1, "columns": {"step": 1, "hazard": 1}, key: value}).encode()
    with contextlib.suppress(BadTraffic):
        assert len(decode(json.dumps(STEPS | {key: value}).encode(), JSON, SIGNATURE)) == 2
    with contextlib.suppress(BadTraffic):
        assert len(decode(b"ILT1" + len(header).to_bytes(4, "little") + header + bytes(9), BINARY, SIGNATURE)) == 1
