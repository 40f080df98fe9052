import pytest
from closed_loop import LINE, hear, judge, pusher, write_slot

ROLLOUT = "env: 'plant:Line', options: {spread: 2}, horizon: 40"


def seeds(*pushes):
    files = {f"{index}.onnx": pusher(push).onnx for index, push in enumerate(pushes)}
    return files | {"candidate.yaml": f"seeds: [{', '.join(files)}]\n"}


def test_the_median_on_validation_ships_and_bears_the_verdict_in_one_look(tmp_path):
    slot, looks = write_slot(tmp_path, LINE, "rollout", ROLLOUT), []
    verdict = hear(slot, seeds(0, 0.5, 0.01, 0.15, 0.4), open_look=lambda model, sealed: looks.append(model))
    export, rollout = verdict.gates[0], verdict.gates[-1]
    assert verdict.export.name == "3.onnx"
    assert [seed["chosen"] for seed in export.evidence["seeds"]] == [False, False, False, True, False]
    assert looks == [verdict.export.model.identity]
    assert rollout.status == "fail"
    assert rollout.evidence["actors"]["seed 0.onnx"]["successes"] == 24
    assert rollout.evidence["actors"]["seed 3.onnx"]["trace_digest"] == rollout.evidence["trace_digest"]


def test_with_no_episodes_the_validation_table_ranks_and_the_worse_middle_seed_ships(tmp_path):
    (tmp_path / "validation.csv").write_text("position,clock,push\n0,1,0.9\n0,2,1.1\n")
    slot = write_slot(tmp_path, LINE + "data: {validation: validation.csv}\n", "claims", "")
    assert hear(slot, seeds(1.3, 1, -2, 0.9)).export.name == "0.onnx"


def test_seeds_that_nothing_can_rank_are_refused(tmp_path):
    verdict = hear(write_slot(tmp_path, LINE, "claims", ""), seeds(0, 1))
    assert [check.code for check in verdict.gates[0].checks] == ["export.seeds"]


@pytest.mark.parametrize(
    ("predicted", "held"),
    [
        ("check: rollout.success_rate, band: [0.9, 1]", True),
        ("check: rollout.success, band: [0.95, 1]", False),
        ("check: accuracy.rmse, band: [0, 1]", None),
    ],
)
def test_a_prediction_is_reported_and_fails_nothing(tmp_path, predicted, held):
    results = judge(write_slot(tmp_path, LINE, "rollout", ROLLOUT), pusher().onnx, f"predicted: [{{{predicted}}}]")
    (entry,) = results["export"].evidence["predicted"]
    assert entry["held"] is held
    assert entry["message"] in results["export"].note
    assert {result.status for result in results.values()} == {"pass", "waived"}
