import statistics

import numpy as np
import pytest
from closed_loop import CARTPOLE, LINE, balancer, case_for, check, failed, linear, pusher, roll, write_slot

from interlock.artifacts.errors import BadConfig
from interlock.controller.binding import Binding
from interlock.controller.prediction import Abstention
from interlock.controller.runner import Model
from interlock.gates.rollout import Policy
from interlock.gates.rollout_checks import competence, lift
from interlock.gates.rollout_trials import Episode, Score


@pytest.fixture
def line(tmp_path):
    def make(settings="", plant="", env="Line", head=LINE):
        horizon = "" if "horizon" in settings else "horizon: 40, "
        return write_slot(tmp_path, head, "rollout", f"env: 'plant:{env}', {horizon}{settings}", plant)

    return make


def score(successes, count=24):
    return Score(tuple(Episode((), n < successes, 501, None if n < successes else "horizon") for n in range(count)))


def candidate(result):
    return result.evidence["actors"]["candidate"]


def test_the_published_wilson_bounds():
    policy = Policy(env="any")
    assert competence(score(21), policy).observed == pytest.approx(0.725, abs=5e-4)
    assert competence(score(17), policy).passed
    assert not competence(score(16), policy).passed
    assert "takes 17" in competence(score(16), policy).message


def test_the_published_lift():
    found = lift(score(21), score(0), Policy(env="any"))
    assert (found.passed, found.observed, found.limit) == (True, 0.875, 0.25)
    assert not lift(score(21), score(16), Policy(env="any")).passed


def test_no_failure_in_800_steps_is_a_horizon_of_801_even_past_the_registered_time_limit(tmp_path):
    slot = write_slot(tmp_path, CARTPOLE, "rollout", "env: CartPole-v1, horizon: 800, episodes: 4")
    result = roll(slot, balancer())
    assert result.status == "pass"
    assert candidate(result)["first_failure_horizon"] == 801
    assert candidate(result)["reward"]["mean"] == 800


def test_a_policy_that_drops_the_pole_fails_with_the_cause(tmp_path):
    result = roll(write_slot(tmp_path, CARTPOLE, "rollout", "env: CartPole-v1"), balancer(0, 0, -1, 0))
    assert failed(result) == {"rollout.success"}
    assert "in 24, the environment ended the episode" in check(result, "rollout.success").message


def test_traces_are_those_of_a_plain_loop(tmp_path):
    import gymnasium

    slot, model = write_slot(tmp_path, CARTPOLE, "rollout", "env: CartPole-v1"), balancer(0, 0, 1, 0)
    lengths = []
    for seed in slot.gates.rollout.episode_seeds(slot, sealed=True):
        env = gymnasium.make("CartPole-v1")
        (x, _), steps, over = env.reset(seed=seed), 0, False
        while not over:
            x, _, over, _, _ = env.step(int(x[2] > 0))
            steps += 1
        lengths.append(steps)
    found = candidate(roll(slot, model))
    assert found["episodes"]["first_failure"] == lengths
    assert found["reward"]["sd"] == pytest.approx(statistics.stdev(lengths))


@pytest.mark.parametrize("horizon", [10, 11, 300])
def test_a_failure_on_any_step_of_the_budget_counts(line, horizon):
    assert candidate(roll(line(f"horizon: {horizon}"), pusher(0.5)))["first_failure_horizon"] == 10


@pytest.mark.parametrize("step", [256, 257, 512])
def test_steps_are_counted_across_spans(line, step):
    result = roll(line("horizon: 600, episodes: 3"), pusher(5 / (step - 0.5)))
    assert candidate(result)["first_failure_horizon"] == step


def test_higher_reward_does_not_replace_an_incumbent_that_lasts_longer(line):
    result = roll(line("options: {spread: 2}"), pusher(0.09), incumbent=pusher(0))
    assert check(result, "rollout.success").passed
    assert failed(result) == {"rollout.paired_regressions", "rollout.first_failure"}
    assert "higher reward" in check(result, "rollout.first_failure").message
    assert result.evidence["decision"] == "protect"


def test_failing_sooner_protects_even_where_both_fail_the_same_episodes(line):
    result = roll(line(), pusher(1), incumbent=pusher(0.5))
    assert check(result, "rollout.paired_regressions").passed
    horizon = check(result, "rollout.first_failure")
    assert (horizon.passed, horizon.observed, horizon.limit) == (False, 5, 10)


def test_a_slot_may_allow_some_paired_regressions(line):
    settings = "options: {spread: 1}, success: info.home, horizon: 3, min_success: 0.1"
    lost = check(roll(line(settings), pusher(gain=-0.5), pusher(gain=-1)), "rollout.paired_regressions").observed
    assert 0 < lost < 12
    for allowed, status in ((lost - 1, "fail"), (lost, "pass")):
        slot = line(f"{settings}, max_paired_regressions: {allowed}")
        assert roll(slot, pusher(gain=-0.5), pusher(gain=-1)).status == status


def test_a_better_candidate_is_accepted(line):
    result = roll(line("options: {spread: 2}"), pusher(0), incumbent=pusher(0.09))
    assert (result.status, result.evidence["decision"]) == ("pass", "accept")


def test_every_repeat_must_succeed_and_the_earliest_failure_counts(line):
    once, often = (candidate(roll(line(f"options: {{wind: 0.45}}, repeats: {n}"), pusher())) for n in (1, 5))
    assert often["successes"] < once["successes"]
    assert (np.array(often["episodes"]["first_failure"]) <= once["episodes"]["first_failure"]).all()


def test_tracking_error_is_the_worst_component_at_each_step_then_the_mean(line):
    slot = line("horizon: 4, tracking: info.error, max_tracking_error: 0.28")
    result = roll(slot, pusher(0.25, -1))
    assert candidate(result)["tracking_error"]["mean"] == pytest.approx((0.25 + 0.25 + 0.3 + 0.4) / 4)
    assert failed(result) == {"rollout.tracking"}


def test_a_failure_signal_ends_the_run_whatever_it_earned(line):
    settings = "success: return, min_return: 2, horizon: 8"
    assert roll(line(settings), pusher(0.5)).status == "pass"
    assert roll(line(settings), pusher(0.2)).status == "fail"
    result = roll(line(f"{settings}, failure: info.far"), pusher(0.5))
    assert (result.status, candidate(result)["first_failure_horizon"]) == ("fail", 7)


@pytest.mark.parametrize("source", ["self.np_random.normal", "np.random.normal", "random.gauss"])
def test_a_draw_that_only_one_policy_causes_shifts_no_later_one(line, source):
    plant = f"""
import random
class Moody(Line):
    def gust(self, push):
        gust = {source}(0, 1)
        if push:
            {source}(0, 1)
        return gust - push
"""
    actors = roll(line("", plant, "Moody"), pusher(0.25), incumbent=pusher(0)).evidence["actors"]
    ours, theirs = (actors[role]["episodes"]["first_failure"] for role in ("candidate", "incumbent"))
    assert ours == theirs
    assert len(set(ours)) > 8


def test_digests_repeat_and_tell_apart_the_smallest_change(line):
    slot = line("options: {wind: 0.1}, sensor_noise: {position: 0.1}")
    digests = [roll(slot, pusher(gain=gain)).evidence["trace_digest"] for gain in (-0.5, -0.5, -0.5000001)]
    assert digests[0] == digests[1] != digests[2]
    assert roll(line("options: {wind: 0.1}"), pusher(gain=-0.5)).evidence["trace_digest"] != digests[0]


def test_a_batch_fixed_at_one_gives_the_same_episodes(line):
    slot = line("options: {wind: 0.6}")
    assert len({roll(slot, pusher(0.01, batch=batch)).evidence["trace_digest"] for batch in (1, "batch")}) == 1


@pytest.mark.parametrize("push", [float("nan"), 2.5])
def test_a_forbidden_command_fails_and_never_reaches_the_plant(line, push):
    plant = "class Strict(Line):\n    def gust(self, push):\n        assert abs(push) <= 2\n        return 0\n"
    result = roll(line("", plant, "Strict"), pusher(push))
    assert failed(result) == {"rollout.success", "rollout.command"}
    assert candidate(result)["first_failure_horizon"] == 1


@pytest.mark.parametrize("step", [3, 40, 256])
def test_a_simulation_that_blows_up_is_a_failure_at_that_step(line, step):
    plant = (
        f"class Fragile(Line):\n    def gust(self, push):\n        return np.nan if self.clock == {step - 1} else 0\n"
    )
    result = roll(line(f"horizon: {40 if step < 99 else 300}, episodes: 3", plant, "Fragile"), pusher())
    assert failed(result) == {"rollout.success"}
    assert candidate(result)["first_failure_horizon"] == step


def test_success_earned_outside_the_regime_does_not_count(line):
    head = LINE.replace("range: [0, 10000]", "range: [0, 10000], regime: [0, 29]")
    result = roll(line(head=head), pusher())
    assert failed(result) == {"rollout.handover"}
    assert check(result, "rollout.handover").observed == 0.25


def test_success_earned_while_too_unsure_to_act_does_not_count(tmp_path):
    slot = write_slot(tmp_path, CARTPOLE, "rollout", "env: CartPole-v1, horizon: 100")
    assert failed(roll(slot, balancer(), abstention=Abstention(min_confidence=0.99))) == {"rollout.handover"}


def test_episodes_or_repeats_that_are_all_alike_are_pointed_out(line):
    note = roll(line("repeats: 2"), pusher()).note
    assert "only 1 of the 24" in note
    assert "repeats are identical" in note
    assert roll(line("repeats: 2, options: {wind: 0.1}"), pusher(), pusher(), rehearsal=True).note.count(";") == 0


def test_a_reference_that_cannot_solve_the_episodes_blocks_and_blames_no_model(line):
    settings = "options: {spread: 2}, success: info.home, reference: 'plant:%s'"
    assert roll(line(settings % "homing"), pusher(gain=-0.5)).status == "pass"
    assert roll(line(settings % "homing"), pusher()).status == "fail"
    assert roll(line(settings % "idle"), pusher()).status == "blocked"


def test_a_baseline_file_must_be_beaten(line, tmp_path):
    slot = line("options: {spread: 2}, success: info.home, baseline: baseline.onnx")
    assert roll(slot, pusher(gain=-0.5)).status == "blocked"
    (tmp_path / "baseline.onnx").write_bytes(pusher(0.1).onnx)
    assert roll(slot, pusher(gain=-0.5)).status == "pass"
    (tmp_path / "baseline.onnx").write_bytes(pusher(gain=-0.6).onnx)
    assert failed(roll(slot, pusher(gain=-0.5))) == {"rollout.lift"}


BROKEN = {
    "unknown id": ({"env": "Nope-v9"}, "Nope"),
    "missing factory": ({"env": "Absent"}, "Absent"),
    "syntax error": ({"plant": "def broken(:"}, "plant.py:"),
    "raises": ({"plant": "class Bad(Line):\n    def gust(self, push): 1 / 0", "env": "Bad"}, "ZeroDivisionError"),
    "exits": ({"plant": "class Bad(Line):\n    def gust(self, push): raise SystemExit", "env": "Bad"}, "SystemExit"),
    "unseeded": (
        {"plant": "class Bad(Line):\n    def gust(self, push): return np.random.default_rng().normal()", "env": "Bad"},
        "two different episodes",
    ),
    "unknown option": ({"settings": "options: {wnid: 1}"}, "wnid"),
    "unknown signal": ({"settings": "failure: info.fell"}, "it has home, far, error"),
    "too few episodes": ({"settings": "episodes: 2"}, "to 3 or more"),
    "missing asset": ({"settings": "assets: [robot.xml]"}, "robot.xml"),
    "missing seal": ({"settings": "seal: secret"}, "secret"),
    "other width": ({"head": LINE.replace("name: clock,", "name: clock, count: 2,")}, "observes 2 numbers"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_set_up_blocks_before_a_look_is_spent(line, tmp_path, name):
    arguments, cause = BROKEN[name]
    slot = write_slot(tmp_path, LINE, "rollout", "env: Nope-v9") if name == "unknown id" else line(**arguments)
    looks = []
    result = roll(slot, pusher(), open_look=lambda *look: looks.append(look))
    assert (result.status, looks) == ("blocked", [])
    assert cause in result.checks[0].message


@pytest.mark.parametrize(("settings", "cause"), [("success: info.hom", "'hom'"), ("options: {limit: 9}", "step 9")])
def test_a_task_that_no_model_could_pass_blocks(line, settings, cause):
    result = roll(line(settings), pusher())
    assert result.status == "blocked"
    assert cause in result.checks[0].message


def test_a_model_that_cannot_run_is_blamed_only_if_it_is_the_candidate(line):
    broken = Model(linear([[1], [1], [1]]).onnx, Binding("x", {"value": "y"}))
    assert roll(line(), broken, incumbent=pusher()).status == "fail"
    assert roll(line(), pusher(), incumbent=broken).status == "blocked"


def test_an_edited_simulator_is_loaded_afresh(line):
    plant = "class Windy(Line):\n    def gust(self, push): return %s\n"
    first, second = (roll(line("", plant % gust, "Windy"), pusher()) for gust in (0, 1))
    assert (first.status, second.status) == ("pass", "fail")
    assert first.evidence["code_digest"] != second.evidence["code_digest"]


def test_only_fresh_episodes_are_a_fresh_holdout(line, tmp_path):
    def digest(settings):
        slot = line(settings)
        return slot.gates.rollout.sealed(case_for(slot, pusher()))[0]

    (tmp_path / "a").write_text("0123456789abcdef\n")
    (tmp_path / "b").write_bytes(b"0123456789abcdef\r\n")
    assert digest("") == digest("episodes: 25, horizon: 9, min_success: 0.4, options: {wind: 0.1}")
    assert digest("seal: a") == digest("seal: b")
    assert len({digest(""), digest("seed: 1"), digest("seal: a")}) == 3


def test_a_rehearsal_plays_other_episodes_and_needs_neither_seal_nor_look(line):
    slot, looks = line("seal: unreadable"), []
    result = roll(slot, pusher(), rehearsal=True, open_look=lambda *look: looks.append(look))
    assert (result.status, result.evidence["scored_on"], looks) == ("pass", "validation", [])
    slot = line("episodes: 5000")
    tiers = [slot.gates.rollout.episode_seeds(slot, sealed) for sealed in (False, True)]
    assert len({*tiers[0], *tiers[1]}) == 10_000


def test_nested_observations_and_whole_number_actions(line):
    plant = """
class Nested(Line):
    observation_space = gymnasium.spaces.Dict(a=gymnasium.spaces.Box(-9, 9, (1,)), b=gymnasium.spaces.Box(0, 99, (1,)))
    action_space = gymnasium.spaces.MultiDiscrete([5], start=[-2])
    def reset(self, **keys):
        return {"a": super().reset(**keys)[0][:1], "b": np.zeros(1)}, {}
    def step(self, action):
        assert self.action_space.contains(action)
        x, *rest = super().step(action)
        return {"b": x[1:], "a": x[:1]}, *rest
"""
    assert candidate(roll(line("", plant, "Nested"), pusher(0.7)))["first_failure_horizon"] == 5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("horizon: 5", "env: is needed"),
        ("env: 'plant.py:Line'", "module:factory"),
        ("env: a, success: is_success", "info.<key>"),
        ("env: a, success: return", "min_return"),
        ("env: a, min_success: 50", "less than 1"),
        ("env: a, min_lift: 0.5", "needs `baseline`"),
        ("env: a, max_tracking_error: 1", "needs `tracking"),
        ("env: a, sensor_noise: {positon: 1}", "not one of the slot's inputs"),
        ("env: a, assets: ../robot.xml", "inside the slot's folder"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, settings, cause):
    with pytest.raises(BadConfig, match=r"gates\.rollout") as error:
        write_slot(tmp_path, LINE, "rollout", settings)
    assert cause in str(error.value)
