import pytest

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.yamlfile import Document
from interlock.gates.case import GatePolicy


@pytest.fixture
def waived(tmp_path):
    def read(text):
        (tmp_path / "gate.yaml").write_text(f"waive: {text}\n")
        return Document.read(tmp_path / "gate.yaml").validate(GatePolicy).waive

    return read


@pytest.mark.parametrize("reason", ["demo", "n/a", "No recipe"])
def test_a_short_reason_is_a_reason(waived, reason):
    assert waived(reason) == reason


@pytest.mark.parametrize("switch", ["true", "False", "no", "off", "None", "disabled", "0", "000000", '" "', '"..."'])
def test_a_switch_in_place_of_a_reason_is_refused(waived, switch):
    with pytest.raises(BadConfig, match="leave `waive` out"):
        waived(switch)
