import numpy as np
import pytest
from pydantic import ValidationError
from scored_models import OUTSIDE, classifier, failed, make_slot, model, plant, regressor, run, said

from interlock.gates.policy import SlotPolicy

SIZE = "Max(Abs(a), Abs(b))"
RISING = f"Add(0.2, Mul(2.0, Relu(Sub({SIZE}, 1.0))))"
NEAR, FAR, SEVERAL = "abstention.near", "abstention.far", "abstention.several"


@pytest.mark.parametrize(
    ("flag", "code", "subjects"),
    [
        (f"Cast({OUTSIDE})", None, set()),
        (f"Cast(Greater({SIZE}, 1.1))", None, set()),
        ("0.0", FAR, {"a", "b"}),
        ("Cast(Greater(Abs(a), 1.0))", FAR, {"b"}),
        ("Cast(Greater(Max(a, Abs(b)), 1.0))", FAR, {"a"}),
        (f"Cast(Greater({SIZE}, 1.55))", NEAR, {"a", "b"}),
        (f"Cast(And({OUTSIDE}, Less({SIZE}, 4.0)))", FAR, {"a", "b"}),
        ("Cast(Xor(Greater(Abs(a), 1.0), Greater(Abs(b), 1.0)))", SEVERAL, set()),
        (f"Cast(Or(Greater({SIZE}, 1.6), Xor(Greater(Abs(a), 1.0), Greater(Abs(b), 1.0))))", SEVERAL, set()),
        (f"Mul(0.49, Cast({OUTSIDE}))", FAR, {"a", "b"}),
        ("1.0", "abstention.false_abstention", set()),
        ("Sqrt(-1.0)", "abstention.false_abstention", set()),
        (f"Cast(Greater({SIZE}, 0.9))", "abstention.false_abstention", set()),
    ],
)
def test_the_flag_must_rise_past_every_face_and_nowhere_much_else(tmp_path, flag, code, subjects):
    result = run("abstention", make_slot(tmp_path), regressor(abstain=flag))
    assert result.status == ("fail" if code else "pass"), said(result)
    assert not code or code in failed(result)
    assert {check.subject for check in result.checks if not check.passed} - {""} == subjects


def test_a_flag_that_is_enough_needs_no_threshold(tmp_path):
    result = run("abstention", make_slot(tmp_path), regressor())
    assert result.evidence["thresholds"] == {"max_sigma": None, "min_confidence": None}
    assert [face["rates"][-1] for face in result.evidence["faces"]] == [1.0] * 4


@pytest.mark.parametrize("flag", [None, "0.0"])
def test_a_rising_sigma_abstains_by_a_threshold_that_is_not_from_the_holdout(tmp_path, flag):
    holdout = plant(3000, 2)
    holdout["a"][:1000] = 1.5
    result = run("abstention", make_slot(tmp_path, holdout=holdout), regressor(sigma=RISING, abstain=flag))
    assert result.status == "pass"
    assert result.evidence["thresholds"]["max_sigma"] == pytest.approx([0.25])


def test_a_stated_threshold_is_the_one_that_is_tested(tmp_path):
    for stated, status in ((0.1, "fail"), (0.5, "pass"), (3.0, "fail")):
        slot = make_slot(tmp_path, gates={"abstention": {"max_sigma": stated}})
        result = run("abstention", slot, regressor(sigma=RISING, abstain=None))
        assert (result.status, list(result.evidence["thresholds"]["max_sigma"])) == (status, [stated])


def test_a_classifier_may_abstain_by_losing_confidence(tmp_path):
    slot = make_slot(tmp_path, "classification")
    humble = model(logits=f"Concat(zero, Mul(Cast(Not({OUTSIDE})), Add(Mul(6.0, a), Mul(2.0, b))))")
    result = run("abstention", slot, humble)
    assert result.status == "pass"
    assert 0.5 < result.evidence["thresholds"]["min_confidence"] < 0.7
    assert run("abstention", slot, classifier(abstain=None)).status == "fail"


def test_a_plain_model_is_sent_to_guard(tmp_path):
    result = run("abstention", make_slot(tmp_path), regressor(sigma=None, abstain=None))
    assert failed(result) == {"abstention.no_signal"}
    assert "interlock guard" in said(result)


@pytest.mark.parametrize(("rows", "a", "status"), [(100, 2.0, "pass"), (100, 0.0, "fail"), (5, 2.0, "blocked")])
def test_the_ood_table_must_abstain_too(tmp_path, rows, a, status):
    slot = make_slot(tmp_path, ood={"a": np.full(rows, a), "b": np.linspace(-1, 1, rows)})
    assert run("abstention", slot, regressor()).status == status


def test_a_slot_with_no_tables_is_judged_on_generated_rows(tmp_path):
    waived = {gate: {"waive": "no labelled data"} for gate in ("accuracy", "calibration")}
    slot, looks = make_slot(tmp_path, gates=waived, train=None, holdout=None), []
    assert run("abstention", slot, regressor(sigma=RISING, abstain=None), looks).status == "pass"
    assert failed(run("abstention", slot, regressor(abstain="1.0"), looks)) == {"abstention.false_abstention"}
    assert looks == []


def test_a_slot_with_nothing_outside_its_regime_is_refused(tmp_path):
    fields = make_slot(tmp_path).model_dump(exclude_unset=True)
    with pytest.raises(ValidationError, match="`regime` is narrower than its `range`"):
        SlotPolicy(**fields | {"inputs": [{"name": name, "range": [-1, 1]} for name in "ab"]})


def test_detection_is_held_by_its_bound(tmp_path):
    policy = make_slot(tmp_path).gates.abstention
    caught = np.arange(100) <= 100 * policy.min_ood_detection
    slot = make_slot(tmp_path, ood={"a": 2.0 * caught, "b": np.linspace(-1, 1, 100)})
    assert failed(run("abstention", slot, regressor())) == {"abstention.ood"}


def test_false_abstention_is_held_by_its_bound(tmp_path):
    candidate = regressor(abstain=f"Cast(Greater({SIZE}, 0.98))")
    seen = run("abstention", make_slot(tmp_path), candidate).evidence["inside"]["value"]
    slot = make_slot(tmp_path, gates={"abstention": {"max_false_abstention": 1.01 * seen}})
    result = run("abstention", slot, candidate)
    assert (result.status, failed(result)) == ("fail", {"abstention.false_abstention"})


@pytest.mark.parametrize(("flag", "status"), [(f"Cast({OUTSIDE})", "blocked"), ("1.0", "fail")])
def test_a_few_familiar_rows_pass_no_model_and_blame_only_a_plainly_useless_one(tmp_path, flag, status):
    waived = {gate: {"waive": "no labelled data"} for gate in ("accuracy", "calibration")}
    slot = make_slot(tmp_path, gates=waived, train=plant(12, 1), holdout=None)
    assert run("abstention", slot, regressor(abstain=flag)).status == status
