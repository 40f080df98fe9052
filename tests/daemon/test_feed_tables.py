import numpy as np
import pytest
from live_bench import slot

from interlock.artifacts.errors import BadConfig
from interlock.controller.traffic import BINARY, decode
from interlock.daemon.feed import Recording


def sent(tmp_path, text, **changes):
    (tmp_path / "table.csv").write_text(text)
    policy = slot(**changes)
    (batch,) = Recording(tmp_path / "table.csv", policy).batches()
    return decode(batch.encode(), BINARY, policy.signature)


def test_columns_are_matched_by_name_and_outcomes_may_be_blank_or_absent(tmp_path):
    batch = sent(tmp_path, "Acted_Power;note;flow;DENSITY;power\n1,5;a;2;3;\n2,5;b;4;5;6\n")
    assert (batch.inputs.tolist(), batch.acted.tolist()) == ([[3, 2], [5, 4]], [[1.5], [2.5]])
    np.testing.assert_array_equal(batch.measured, [[np.nan], [6]])
    assert np.isnan(sent(tmp_path, "density,flow,acted_power\n1,2,3\n").measured).all()


def test_rows_go_in_the_order_of_time_and_each_group_starts_an_episode(tmp_path):
    text = "shot,time,density,flow,acted_power\n"
    text += "2,2026-01-01 02:00,3,0,0\n1,2026-01-01 01:00,2,0,0\n1,2026-01-01 00:00,1,0,0\n"
    batch = sent(tmp_path, text, data={"group": "shot"})
    assert (batch.inputs[:, 0].tolist(), batch.start.tolist()) == ([1, 2, 3], [True, False, True])
    assert np.ptp(batch.time) == 7200


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6, 10**9])
def test_unix_time_in_any_unit_spans_the_same(tmp_path, ticks):
    rows = "".join(f"{(1_800_000_000 + second) * ticks},1,2,3\n" for second in (0, 60))
    assert np.ptp(sent(tmp_path, f"time,density,flow,acted_power\n{rows}").time) == pytest.approx(60)


@pytest.mark.parametrize(
    ("header", "step", "seconds"),
    [("time", 1 / 24, 3600), ("time (d)", 1, 86400), ("time (s)", 1, 1), ("time", 0.02, 0.02)],
)
def test_serial_dates_span_days_and_seconds_near_them_span_seconds(tmp_path, header, step, seconds):
    rows = "".join(f"{45000.5 + row * step},1,2,3\n" for row in range(3))
    assert np.ptp(sent(tmp_path, f"{header},density,flow,acted_power\n{rows}").time) == pytest.approx(2 * seconds)


def test_classes_are_given_by_name_or_index(tmp_path):
    classifier = {
        "task": "classification",
        "outputs": [{"name": "push", "classes": ["left", "right"]}],
        "gates": {"accuracy": {"max_rmse": None, "max_error_rate": 0.2}},
    }
    batch = sent(tmp_path, "density,flow,acted_push,push\n1,2,Right,0\n1,3,0,right\n", **classifier)
    assert (batch.acted.tolist(), batch.measured.tolist()) == ([[1], [0]], [[0], [1]])


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("density,flow,power\n1,2,3\n", {}, "no column 'acted_power'"),
        ("density,flow,acted_power\n", {}, "has no rows"),
        ("time,density,flow,acted_power\n45000.5,1,2,3\n45001,1,2,3\n", {}, "could be seconds, or a spreadsheet's"),
        ("density,flow,acted_power\n1,2,3\n", {"routing": {"signals": "contacts"}}, "no column 'contacts'"),
    ],
)
def test_a_table_that_cannot_serve_is_refused_with_its_cause(tmp_path, text, changes, message):
    with pytest.raises(BadConfig, match=message):
        sent(tmp_path, text, **changes)
