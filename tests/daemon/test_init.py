import numpy as np
import pytest
import yaml
from click.testing import CliRunner

import interlock.daemon.commands.init
import interlock.daemon.commands.schema  # noqa: F401
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadConfig, InterlockError
from interlock.artifacts.keys import load_keys
from interlock.daemon.commands import app
from interlock.daemon.site import load_site
from interlock.gates.policy import load_slot

BOUNDS = ("--range", "*=-1000:5000", "--limits", "*=-100:100")
ROWS = 1500


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def init(tmp_path):
    def init(*arguments, columns=None):
        if columns:
            rows = zip(*columns.values(), strict=True)
            (tmp_path / "log.csv").write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]))
            arguments = ("--data", "log.csv", *arguments)
        return CliRunner().invoke(app, ["init", "site", *arguments], catch_exceptions=False).output

    return init


def plant():
    random = np.random.default_rng(0)
    flow, heat = random.uniform(2, 8, (2, ROWS))
    return {"flow": flow, "heat": heat, "power": 2 * flow + heat + random.normal(0, 0.5, ROWS)}


def drafted(tmp_path, name="power"):
    return load_slot(tmp_path / "site" / "slots" / f"{name}.yaml")


def test_a_draft_is_refused_until_ranges_and_limits_are_filled_in(init, tmp_path):
    assert "flow, heat, power" in init("--outputs", "POWER", columns=plant())
    with pytest.raises(BadConfig, match=r"(?s)range = FILL_IN.*range = FILL_IN.*limits = FILL_IN"):
        drafted(tmp_path)
    file = tmp_path / "site" / "slots" / "power.yaml"
    file.write_text(file.read_text().replace("FILL_IN", "[0, 40]"))
    slot = drafted(tmp_path)
    assert [column.regime for column in slot.inputs] == [(2, 8), (2, 8)]
    assert 0.6 <= slot.gates.accuracy.max_rmse["power"] <= 0.8
    assert Dataset(slot).review() == []
    site = load_site(tmp_path / "site" / "interlock.yaml")
    assert site.slot_files() == [file] and (site.inbox / "power").is_dir() and load_keys(site.state / "keys")
    assert slot.data.holdout.stat().st_mode & 0o077 == 0


def test_tiers_are_blocks_of_time_with_a_gap_between_them(init, tmp_path):
    order = np.random.default_rng(1).permutation(ROWS)
    stamps = np.datetime64("2026-01-01T00:00") + order * np.timedelta64(1, "h")
    init("--outputs", "power", *BOUNDS, columns={"Timestamp": stamps, **plant()})
    slot = drafted(tmp_path)
    data = Dataset(slot)
    assert slot.signature.input_names == ("flow", "heat") and slot.data.gap > 2 * 3600
    assert np.abs(data.holdout.time[:, None] - data.train.time).min() == 3 * 3600
    assert data.review() == []


def test_no_group_is_in_two_tiers(init, tmp_path):
    init("--outputs", "power", *BOUNDS, columns={"shot": [f"S{row % 30}" for row in range(ROWS)], **plant()})
    data = Dataset(drafted(tmp_path))
    groups = [set(table.groups) for table in (data.train, data.validation, data.holdout)]
    assert [len(each) for each in groups] == [18, 6, 6] and len(set.union(*groups)) == 30


def test_the_holdout_has_no_say_in_the_regime(init, tmp_path):
    columns = plant()
    columns["flow"][85] = 900
    init("--outputs", "power", *BOUNDS, columns=columns)
    slot = drafted(tmp_path)
    assert Dataset(slot).holdout.x.max() == 900 and slot.inputs[0].regime == (2, 8)


def test_words_and_bad_readings_are_left_out_and_said_so(init, tmp_path):
    columns = plant() | {"operator": ["night"] * ROWS}
    columns["heat"] = ["I/O Timeout", -9999, *columns["heat"][2:]]
    columns["flow (kg/s)"] = columns.pop("flow")
    said = init("--outputs", "power", "--missing", "-9999", *BOUNDS, columns=columns)
    assert "not numbers: operator" in said and "2 of 1,500 rows" in said
    assert drafted(tmp_path).signature.input_names == ("heat", "flow")


@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        (("yes", "no"), (), ("no", "yes")),
        (("yes", "no"), ("--classes", "yes,no"), ("yes", "no")),
        ((10, 2), ("--classify",), ("2", "10")),
        (("true", "false"), (), ("false", "true")),
    ],
)
def test_a_classifier_is_drafted_from_its_labels(init, tmp_path, labels, options, classes):
    columns = plant()
    columns["trip"] = np.where(columns.pop("power") > 15, *labels)
    init("--outputs", "trip", "--range", "*=0:10", *options, columns=columns)
    slot = drafted(tmp_path, "trip")
    assert slot.signature.outputs[0].classes == classes and 0 < slot.gates.accuracy.max_error_rate < 0.2
    train = Dataset(slot).train
    assert classes[int(train.y[train.x.sum(axis=1).argmax(), 0])] == str(labels[0])


def test_a_likely_marker_of_bad_readings_is_asked_about(init, tmp_path):
    columns = plant()
    columns["heat"][::50] = -9999
    with pytest.raises(BadConfig, match=r"heat holds -9999.*--missing -9999"):
        init("--outputs", "power", columns=columns)
    init("--outputs", "power", "--missing", "none", "--range", "*=-1e4:1e4", "--limits", "*=0:40", columns=columns)
    assert drafted(tmp_path).inputs[1].regime[0] <= -9999


def test_arrays_stay_arrays(init, tmp_path):
    obs = np.random.default_rng(0).uniform(2, 8, (ROWS, 3))
    np.savez(tmp_path / "log.npz", obs=obs, torque=obs[:, :2] ** 2, shot=[f"S{row // 50}" for row in range(ROWS)])
    init("--data", "log.npz", "--outputs", "torque", *BOUNDS)
    slot = drafted(tmp_path, "torque")
    assert slot.signature.output_names == ("torque_0", "torque_1") and Dataset(slot).review() == []
    with np.load(slot.data.train) as train:
        assert (train["torque"] == train["obs"][:, :2] ** 2).all() and len(set(train["shot"])) == 18


def test_a_second_slot_is_added_and_nothing_is_overwritten(init, tmp_path):
    init("--outputs", "power", columns=plant())
    keys = (tmp_path / "site/state/keys/signing.json").read_bytes()
    file = tmp_path / "site/slots/power.yaml"
    file.write_text("# mine")
    with pytest.raises(BadConfig, match="another --name"):
        init("--outputs", "power", columns=plant())
    init("--outputs", "heat", columns=plant())
    assert file.read_text() == "# mine" and (tmp_path / "site/state/keys/signing.json").read_bytes() == keys


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give --data TABLE and --outputs"),
        (("--outputs", "pwr"), "no column 'pwr'; the table has flow, heat, power"),
        (("--outputs", "power", "--inputs", "power"), "is an output"),
        (("--outputs", "power", "--ignore", "flow,heat"), "no column of numbers"),
        (("--outputs", "power", "--range", "flow=5"), "NAME=LOW:HIGH"),
        (("--outputs", "power", "--range", "flow=0:inf"), "finite"),
        (("--outputs", "power", "--limits", "flow=0:1"), "the names are power"),
        (("--outputs", "power", "--name", "../up"), "--name"),
        (("--outputs", "power", "--block", "1000"), "needs 5 blocks"),
        (("--outputs", "power", "--classify"), "from 2 to 1000"),
        (("--outputs", "power", "--encoding", "klingon"), "not a text encoding"),
    ],
)
def test_bad_usage_is_explained_and_writes_nothing(init, tmp_path, arguments, message):
    with pytest.raises(InterlockError, match=message):
        init(*arguments, columns=plant())
    assert not (tmp_path / "site").exists()


def test_an_environment_gives_a_slot_in_which_rollout_stands_in(init, tmp_path):
    pytest.importorskip("gymnasium")
    assert "obs_1, obs_3" in init("--env", "CartPole-v1")
    file = tmp_path / "site/slots/cartpole-v1.yaml"
    assert yaml.safe_load(file.read_text())["inputs"][0]["range"] == [-4.8, 4.8]
    file.write_text(file.read_text().replace("FILL_IN", "[-20, 20]"))
    slot = load_slot(file)
    waived = {name for name, policy in slot.gates.sequence.items() if policy.waive}
    assert waived == {"accuracy", "calibration"} and slot.gates.rollout.horizon == 500
    assert slot.signature.regime.contains(Dataset(slot).train.x).all()
    assert slot.gates.rollout.min_return == 475
    assert "in it: min_return" in init("--env", "Pendulum-v1")
    with pytest.raises(BadConfig, match="min_return = FILL_IN: is yours to fill in"):
        drafted(tmp_path, "pendulum-v1")
    with pytest.raises(BadConfig, match="--env Nowhere-v0"):
        init("--env", "Nowhere-v0")


def test_hourly_rows_under_a_column_of_dates_are_split_by_whole_days(init, tmp_path):
    days = np.datetime64("2024-01-01") + np.arange(ROWS) // 24
    clock = {"Date": days, "Time": [f"{row % 24:02}:00" for row in range(ROWS)]}
    assert "blocks of 5 times of about 23 rows" in init("--outputs", "power", *BOUNDS, columns=clock | plant())
    data = Dataset(drafted(tmp_path))
    assert data.review() == [] and not np.intersect1d(data.train.time, data.holdout.time).size


@pytest.mark.parametrize(
    "clock",
    [
        {"Time": 45000.5 + np.arange(ROWS) / 24},
        {"Time (ms)": 3_600_000 * np.arange(ROWS), "time (s)": np.random.default_rng(0).uniform(size=ROWS)},
    ],
    ids=["serial dates", "a name that keeps its unit"],
)
def test_drafted_tables_keep_their_times(init, tmp_path, clock):
    assert "Still to mend" not in init("--outputs", "power", *BOUNDS, columns=clock | plant())
    assert np.diff(Dataset(drafted(tmp_path)).holdout.time).min() == pytest.approx(3600)
