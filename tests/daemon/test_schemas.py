import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from interlock.daemon.schemas import KINDS, json_schema, standard_profile
from interlock.gates.policy import load_slot

CONFIGS = Path(__file__).parents[2] / "configs"
SLOTS = sorted((CONFIGS / "slots").glob("*.yaml"))


def complaints(kind, text):
    validator = jsonschema.Draft202012Validator(json.loads(json_schema(kind)))
    return [error.message for error in validator.iter_errors(yaml.safe_load(text))]


@pytest.mark.parametrize("kind", KINDS)
def test_the_published_schemas_are_current(kind):
    published = (CONFIGS / "schemas" / f"{kind}.json").read_text()
    assert published == json_schema(kind), f"run: interlock schema {kind} > configs/schemas/{kind}.json"


def test_the_published_profile_is_current():
    published = (CONFIGS / "standard-profile.yaml").read_text()
    assert published == standard_profile(), "run: interlock profile > configs/standard-profile.yaml"


@pytest.mark.parametrize("slot", SLOTS, ids=lambda path: path.stem)
def test_naming_the_standard_profile_changes_nothing(slot, tmp_path):
    (tmp_path / "profile.yaml").write_text(standard_profile())
    (tmp_path / "plain.yaml").write_text(slot.read_text())
    (tmp_path / "named.yaml").write_text(slot.read_text() + "profile: profile.yaml\n")
    plain, named = (load_slot(tmp_path / name).model_dump(exclude={"profile"}) for name in ("plain.yaml", "named.yaml"))
    assert plain == named


def test_an_editor_accepts_the_examples_and_the_short_forms():
    assert not complaints("site", (CONFIGS / "interlock.yaml").read_text())
    assert not complaints("profile", standard_profile())
    assert not complaints("candidate", "model: model.pt2\nrecipe: python train.py\noutputs: [value, sigma]")
    assert [complaints("slot", slot.read_text()) for slot in SLOTS] == [[], []]


@pytest.mark.parametrize(("old", "new"), [("max_rmse", "max_rsme"), ("[0, 20]", "FILL_IN"), ("regression", "fit")])
def test_an_editor_marks_a_mistake(old, new):
    assert complaints("slot", SLOTS[0].read_text().replace(old, new))
