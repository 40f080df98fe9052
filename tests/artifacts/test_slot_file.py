import pytest

from interlock.artifacts.errors import BadConfig
from interlock.gates.policy import load_slot

SLOT = """\
name: heater
inputs:
  - {name: obs, count: 2, range: [-5, 5], regime: [-1, 1]}
  - {name: last, range: [0, 40]}
outputs:
  - {name: power, limits: [0, 40]}
data: {holdout: holdout.csv}
gates:
  accuracy:
    max_rmse: 0.5
  envelope: {rules: ["power - last <= 5"]}
"""


@pytest.fixture
def edited(tmp_path):
    def edited(old="", new=""):
        assert old in SLOT
        (tmp_path / "slot.yaml").write_text(SLOT.replace(old, new, 1))
        return load_slot(tmp_path / "slot.yaml")

    return edited


def test_a_slot_gives_its_signature(edited):
    signature = edited().signature
    assert signature.input_names == ("obs_0", "obs_1", "last")
    assert signature.regime.high.tolist() == [1, 1, 40]
    assert signature.rules.on_inputs.tolist() == [[0, 0, -1]]


def test_a_threshold_in_scientific_notation_is_a_number(edited):
    assert edited("0.5", "1e-3").gates.accuracy.max_rmse == 0.001


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5", ".nan", r":10: gates.accuracy.max_rmse = .nan: must be a finite number"),
        ("0.5", "-1", r":10: gates.accuracy.max_rmse = -1: must be greater than 0"),
        ("max_rmse", "max_rsme", r":10: gates.accuracy.max_rsme = 0.5: unknown key; did you mean 'max_rmse'"),
        ("0.5", "0.5\n    max_rmse: 5", r":11: max_rmse is given twice"),
        ("0.5", "{power: .nan}", r":10: gates.accuracy.max_rmse.power = .nan: must be a finite"),
        ("0.5", "{pwoer: 1}", r":10: gates.accuracy.max_rmse.pwoer = 1: is not an output"),
        ("heater", "my heater", r":1: name = my heater: use up to 63 ASCII letters"),
        ("regime: [-1, 1]", "regime: [-9, 1]", r":3: inputs\[0\].regime .*inside the range"),
        (", range: [0, 40]", "", r":4: inputs\[1\].range: is needed"),
        ("name: last", "name: OBS_1", "'obs_1' is declared twice"),
        (", limits: [0, 40]", "", r":6: outputs\[0\].limits: is needed"),
        ("limits: [0, 40]", "classes: [a, b]", "needs `task: classification`"),
        ("power - last", "power - lats", r":11: .*did you mean 'last'"),
        ("power - last", "last", "names no output"),
    ],
)
def test_a_mistake_is_refused_by_key_and_line(edited, old, new, message):
    with pytest.raises(BadConfig, match=message):
        edited(old, new)


def test_a_profile_fills_in_what_the_slot_leaves_out(edited, tmp_path):
    (tmp_path / "ours.yaml").write_text("gates: {accuracy: {max_rmse: 9, margin: 0.2}}\n")
    accuracy = edited("data:", "profile: ours.yaml\ndata:").gates.accuracy
    assert (accuracy.max_rmse, accuracy.margin) == (0.5, 0.2)


def test_a_profile_cannot_waive_a_gate(edited, tmp_path):
    (tmp_path / "ours.yaml").write_text("gates:\n  parity: {waive: for every slot}\n")
    with pytest.raises(BadConfig, match=r"ours\.yaml:2: .*only the slot itself"):
        edited("data:", "profile: ours.yaml\ndata:")
