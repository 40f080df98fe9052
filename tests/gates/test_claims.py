import numpy as np
import onnx
import pytest
from closed_loop import WAIVED, check, failed, judge

from interlock.artifacts.errors import BadConfig
from interlock.gates.policy import load_slot

HEAD = """name: burner
inputs: [{name: wall_load, range: [0, 10], regime: [1, 3]}]
outputs: [{name: availability, limits: [0, 1]}]
data: {train: train.csv}
gates:
"""
CLAIMS = """  claims:
    constraints:
      - {name: plug_stress, range: [3, 3.9], statement: Plug stress is 3 to 3.9 times the allowable.}
      - {name: availability, range: [0.86, 0.995], statement: Availability is 0.86 to 0.995.}
"""


def model(top):
    """About 0.9 inside the regime, and rising to `top` only near the end of the sensor's range."""
    return onnx.parser.parse_model(f"""
    <ir_version: 9, opset_import: ["" : 17]>
    burner (float[batch, 1] x) => (float[batch, 1] y)
    <float[1, 1] w = {{0.012}}, float[1] b = {{0.88}}, float low = {{0.86}}, float high = {{{top}}}> {{
        raw = Gemm(x, w, b)
        y = Clip(raw, low, high)
    }}""").SerializeToString()


@pytest.fixture
def burner(tmp_path):
    def make(claims=CLAIMS, envelope=False, head=HEAD):
        waived = WAIVED.replace("  envelope: {waive: not under test}\n", "") if envelope else WAIVED
        rows = "".join(f"{load},0.9\n" for load in np.random.default_rng(0).uniform(1, 3, 500))
        (tmp_path / "train.csv").write_text(f"wall_load,availability\n{rows}")
        (tmp_path / "slot.yaml").write_text(head + waived + claims)
        return load_slot(tmp_path / "slot.yaml")

    return make


@pytest.mark.parametrize(
    ("claims", "codes"),
    [
        ("{}", set()),
        ("{availability: 0.995, Plug Stress: [3, 3.5]}", set()),
        ("{availability: 0.9998}", {"claims.declared"}),
        ("{availability: [0.9, 0.9998]}", {"claims.declared"}),
        ("{plug_stress: 0.9}", {"claims.declared"}),
        ("{availabilty: 0.9998}", {"claims.unknown"}),
    ],
)
def test_declared_claims_stay_within_the_constraints(burner, claims, codes):
    result = judge(burner(), model(0.995), f"claims: {claims}")["claims"]
    assert failed(result) == codes
    assert result.status == ("fail" if codes else "pass")


def test_a_failure_gives_the_number_the_limit_and_the_sentence(burner):
    found = check(judge(burner(), model(0.995), "claims: {availability: 0.9998}")["claims"], "claims.declared")
    assert (found.observed, found.limit) == (0.9998, 0.995)
    assert found.message.endswith("Availability is 0.86 to 0.995.")


def test_the_envelope_holds_a_tied_output(burner):
    slot = burner(envelope=True)
    assert judge(slot, model(0.995))["envelope"].status == "pass"
    breach = check(judge(slot, model(0.9998))["envelope"], "envelope.breach")
    assert breach.observed > 0.995
    assert not slot.signature.permits(np.ones((1, 1)), np.array([[0.9998]], np.float32))[0]


def test_waiving_the_envelope_does_not_free_a_tied_output(burner):
    assert failed(judge(burner(), model(0.9998))["claims"]) == {"claims.output"}
    assert check(judge(burner(), model(0.995))["claims"], "claims.output").passed


def test_a_tied_output_that_is_not_finite_fails_where_the_envelope_is_waived(burner):
    broken = onnx.load_from_string(model(0.995))
    broken.graph.node.insert(0, onnx.helper.make_node("Div", ["x", "x"], ["one"]))
    broken.graph.node[1].input[0] = "one"
    assert failed(judge(burner(), broken.SerializeToString())["claims"]) == {"claims.output"}


def test_a_candidate_with_nothing_to_claim_passes(burner):
    assert judge(burner("  claims: {}\n"), model(0.9998))["claims"].status == "pass"


def test_a_waiver_lifts_the_rule_and_still_shows_the_constraints(burner):
    slot = burner(CLAIMS + "    waive: A study of another machine\n")
    assert slot.signature.rule_texts == ()
    assert [(each["name"], each["outputs"]) for each in slot.constraints] == [
        ("plug_stress", []),
        ("availability", ["availability"]),
    ]


@pytest.mark.parametrize(
    ("regime", "status"),
    [
        ("wall_load: [1, 3]", "pass"),
        ("wall_load: [1, 3.2]", "fail"),
        ("wall_load: [0.5, 2]", "fail"),
        ("x: [1, 2]", "fail"),
    ],
)
def test_a_claimed_regime_is_no_wider_than_the_data(burner, regime, status):
    assert judge(burner(), model(0.995), f"regime: {{{regime}}}")["claims"].status == status


def test_a_regime_is_held_to_the_candidates_own_table_and_needs_one(burner):
    own = {"own.csv": "wall_load,availability\n1,0.9\n2,0.9\n"}
    claim = "regime: {wall_load: [1, 3]}"
    assert judge(burner(), model(0.995), f"train: own.csv\n{claim}", own)["claims"].status == "fail"
    slot = burner(head=HEAD.replace("data: {train: train.csv}\n", ""))
    assert failed(judge(slot, model(0.995), claim)["claims"]) == {"claims.regime"}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ("name: Availability, range: [0, 1], statement: Said twice.", "listed twice"),
        ("name: uptime, output: uptime, range: [0, 1], statement: No such output.", "not one of the slot's outputs"),
        ("name: uptime, output: availability, range: [86, 99.5], statement: In percent.", "lies outside"),
        ("name: uptime, range: [0, 1]", "statement: is needed"),
    ],
)
def test_a_wrong_constraint_is_named(burner, constraint, cause):
    with pytest.raises(BadConfig, match=cause):
        burner(f"{CLAIMS}      - {{{constraint}}}\n")
