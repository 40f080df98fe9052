import subprocess
import sys
import time

import numpy as np
import pytest
from onnx.parser import parse_model
from release_site import INPUTS, Site, affine, counter, entry_of, heater, onnx_of, with_golden_of
from sites import until

from interlock.controller import Controller
from interlock.controller.binding import Binding
from interlock.controller.config import Config
from interlock.controller.courtesy import giving_way
from interlock.controller.prediction import Abstention
from interlock.controller.risk import RiskRule, Routing
from interlock.controller.signature import Output, Signature

NAN = float("nan")
ROW = [1.0, 10.0]


def start(site, fallback=lambda x: 0.1):
    return Controller.from_config(site.config, fallback=fallback)


def running(site, model, **more):
    site.publish(model, **more)
    site.pull()
    return start(site)


def settled(site, controller):
    until(lambda: controller.status()["serial"] == site.serial)


def test_it_starts_from_the_local_copy_with_the_daemon_away(site):
    site.publish(affine("a", 12))
    site.pull()
    site.server.stop()
    with start(site) as controller:
        decision = controller.step(ROW)
        assert (decision.command.tolist(), decision.source, decision.model) == ([13], "model", "a")
        assert "no whole answer" in until(lambda: controller.status()["error"])
        assert controller.step(ROW).source == "model"


def test_every_fallback_has_its_reason_and_is_counted(site):
    cases = [
        ([NAN, 10], "non_finite_input"),
        ([None, 10], "non_finite_input"),
        ([10.5, 10], "outside_regime"),
        ([-9, 10], "outside_limits"),
        ([9, 1], "broke_rule"),
        *(
            (x, "malformed_input")
            for x in ([1], 1.0, [1, 2, 3], None, "12", b"12", ["a", "b"], {"demand": 1}, [[1, 2], [3, 4]])
        ),
    ]
    with running(site, affine("a", 8), signature=heater(rules=("power - last <= 5",))) as controller:
        for x, reason in cases:
            decision = controller.step(x)
            assert (decision.source, decision.reason, decision.command.tolist()) == ("fallback", reason, [0.1]), x
        for x in (np.array(ROW), np.array([ROW], np.float32), (1, 10), {"last": 10, "demand": 1}):
            assert controller.step(x).command.tolist() == [9]
        assert controller.status()["rejections"]["malformed_input"] == 9
    assert (site.server.reports[-1]["steps"], site.server.reports[-1]["model_steps"]) == (18, 4)


@pytest.mark.parametrize("bad", [NAN, float("inf"), -float("inf")])
def test_a_model_that_would_hide_nan_never_sees_it(site, bad):
    nodes = [("Gemm", "x w", "g"), ("IsNaN", "g", "n"), ("Where", "n c g", "k"), ("Clip", "k c d", "y")]
    onnx = onnx_of(nodes, {"x": 2}, {"y": 1}, w=[[1], [0]], c=5, d=6)
    with running(site, entry_of("a", onnx, Binding("x", {"value": "y"}))) as controller:
        assert controller.step([bad, 10]).reason == "non_finite_input"
    (batch,) = site.batches()
    assert np.isnan(batch.proposed).all()
    assert np.isnan(batch.model_seconds).all()


def test_outputs_of_other_types_and_ranks_and_one_in_two_roles_are_read_right(site):
    text = """<ir_version: 9, opset_import: ["" : 17]>
    odd (float[1, 2] x) => (double[1, 1] y, bool[1] flag) <float[2, 1] w = {1, 1}, float top = {20}> {
        sum = MatMul(x, w)
        y = Cast<to = 11>(sum)
        most = ReduceMax<axes = [1], keepdims = 0>(x)
        flag = Greater(most, top)
    }"""
    binding = Binding("x", {"value": "y", "sigma": "y", "abstain": "flag"}, single_row=True)
    model = entry_of("a", parse_model(text).SerializeToString(), binding, abstention=Abstention((15.0,)))
    with running(site, model) as controller:
        assert controller.step(ROW).command == 11
        assert [controller.step(x).reason for x in ([1, 15], [-9, 21], [-9, 20])] == [
            "abstained",
            "abstained",
            "admitted",
        ]


def test_a_fallback_that_fails_repeats_the_last_command_and_is_reported(site):
    site.publish(affine("a", 12))
    site.pull()
    with start(site, lambda x: 1 / 0) as controller:
        assert controller.step([NAN, 0]).command is None
        controller.step(ROW)
        decision = controller.step([NAN, 0])
        assert (decision.reason, decision.command.tolist()) == ("fallback_error", [13])
        assert "ZeroDivisionError" in controller.status()["error"]


def test_signals_risk_and_cooldown_reach_the_loop(site):
    routing = Routing(max_consecutive=2, signals=("contacts",), risk=(RiskRule("touch", "high", ("contacts > 0",)),))
    with running(site, affine("a", 12), routing=routing) as controller:
        given = [{"contacts": 0}] * 4 + [None, {}, {"contacts": "many"}, [0], {"contacts": 2}]
        reasons = [controller.step(ROW, signals).reason for signals in given]
    assert reasons == ["admitted", "admitted", "cooldown", "admitted", *["missing_signal"] * 4, "touch"]


def test_a_classifier_commands_an_index_and_takes_outcomes_by_name(tmp_path):
    site = Site(tmp_path, Signature("classification", INPUTS, (Output("push", (0, 1), ("left", "right")),)))
    onnx = onnx_of([("Gemm", "x w", "y")], {"x": 2}, {"y": 2}, w=[[-1, 1], [0, 0]])
    site.publish(entry_of("a", onnx, Binding("x", {"logits": "y"}), site.signature), routing=Routing(min_margin=0.5))
    site.pull()
    with start(site, lambda x: "left") as controller:
        decisions = [controller.step([demand, 0]) for demand in (3, -3, 0.1)]
        controller.outcome(decisions[0], "right")
        controller.outcome(decisions[1], 7)
        assert controller.status()["drops"] == 1
    site.server.stop()
    assert [(each.command, each.reason) for each in decisions] == [(1, "admitted"), (0, "admitted"), (0, "low_margin")]
    assert site.batches()[-1].measured.tolist() == [[1]]


def test_swaps_and_a_rollback_miss_no_step_and_all_of_it_is_recorded(site):
    a, b = affine("a", 12), affine("b", 14)
    site.config.write_text(site.config.read_text() + "buffer: 1000000\n")
    with start(site) as controller:
        decisions = [controller.step(ROW)]
        for model in (a, b, a):
            site.publish(model)
            until(lambda id=model.id: decisions.append(controller.step(ROW)) or decisions[-1].model == id)
            controller.outcome(decisions[-1], 13.5, hazard=model is b)
    first = next(index for index, decision in enumerate(decisions) if decision.model)
    assert all(each.command == {"a": 13, "b": 15}[each.model] for each in decisions[first:])
    steps = [batch for batch in site.batches() if batch.inputs is not None]
    assert np.concatenate([batch.step for batch in steps]).tolist() == list(range(len(decisions)))
    assert np.concatenate([batch.acted for batch in steps]) == pytest.approx(np.array([d.command for d in decisions]))
    assert [batch.model for batch in steps for _ in batch.step] == [each.model for each in decisions]
    late = [batch for batch in site.batches() if batch.inputs is None]
    assert np.concatenate([batch.hazard for batch in late]).tolist() == [False, True, False]
    assert site.server.reports[-1].items() >= {"model": "a", "serial": 3, "in_step": True, "drops": 0}.items()


def test_a_full_buffer_drops_and_counts_and_the_rest_is_sent_later(site):
    site.config.write_text(site.config.read_text() + "buffer: 10\n")
    site.publish(affine("a", 12))
    site.pull()
    site.server.refuse = 503
    with start(site) as controller:
        assert all(controller.step(ROW).source == "model" for _ in range(25))
        until(lambda: "traffic is waiting" in controller.status()["error"])
        site.server.refuse = None
        until(lambda: site.server.traffic and not controller.status()["error"])
        for _ in range(5):
            controller.step(ROW)
        assert controller.status()["drops"] == 15
    assert np.concatenate([batch.step for batch in site.batches()]).tolist() == [*range(10), *range(25, 30)]


def test_a_hazard_is_sent_though_measurements_have_filled_the_buffer(site):
    site.config.write_text(site.config.read_text() + "buffer: 32\n")
    site.publish(affine("a", 12))
    site.pull()
    site.server.refuse = 503
    with start(site) as controller:
        for _ in range(50):
            controller.outcome(decision := controller.step(ROW), 13.5)
        controller.outcome(decision, hazard=True)
        site.server.refuse = None
    assert [step for batch in site.batches() if batch.inputs is None for step in batch.step[batch.hazard]] == [49]


def test_the_switch_interval_is_short_only_while_work_goes_on():
    usual = sys.getswitchinterval()
    with giving_way:
        with giving_way:
            pass
        assert sys.getswitchinterval() < usual / 10
    assert sys.getswitchinterval() == usual


def test_a_tighter_limit_applies_at_once_and_survives_a_failed_model_and_a_revert(site):
    a, b = affine("a", 12), affine("b", 14)
    site.publish(a)
    site.pull()
    with running(site, b) as controller:
        site.publish(b, signature=heater(limit=20))
        settled(site, controller)
        assert controller.step([7, 10]).reason == "outside_limits"
        site.publish(with_golden_of(affine("c", 1), a), signature=heater(limit=16))
        settled(site, controller)
        assert (controller.step([2, 10]).command, controller.step([3, 10]).reason) == (16, "outside_limits")
        assert controller.status().items() >= {"model": "b", "self_test": "fail", "in_step": False}.items()
        site.server.stop()
        site.puller().revert()
        until(lambda: controller.model == "a")
        assert (controller.step([4, 10]).command, controller.step([5, 10]).reason) == (16, "outside_limits")


def test_a_recurrent_model_keeps_its_state_and_swaps_only_on_activate(site):
    def commands(count):
        return [controller.step(ROW).command[0] for _ in range(count)]

    one, two = counter("one", 1), counter("two", 2)
    with running(site, one) as controller:
        assert commands(2) == [1, 2]
        assert controller.step([15, 0]).reason == "outside_regime"
        assert controller.step([NAN, 0]).reason == "non_finite_input"
        site.publish(two, signature=heater(limit=5))
        until(lambda: controller.pending == "two")
        assert commands(3) == [4, 5, 0.1]
        controller.reset()
        assert commands(1) == [1]
        assert (controller.activate(), controller.activate(), commands(2)) == (True, False, [2, 4])
        site.publish(one, withdrawn=("two",))
        until(lambda: controller.pending == "one")
        assert controller.step(ROW).reason == "no_model"
        controller.activate()
        assert commands(1) == [1]


def test_a_state_outside_what_was_proved_falls_back_until_reset(site):
    with running(site, counter("one", 1, high=1.5)) as controller:
        assert [controller.step(ROW).reason for _ in range(3)] == ["admitted", "admitted", "state_out_of_bounds"]
        controller.reset()
        assert controller.step(ROW).command == 1


@pytest.mark.parametrize("away", [True, False])
@pytest.mark.parametrize("clock", [lambda: 30.0, lambda: time.time() + 400 * 86400], ids=["1970", "ahead"])
def test_a_wrong_clock_keeps_the_model_refuses_updates_and_says_why(site, clock, away):
    site.publish(affine("a", 12))
    site.pull()
    site.publish(affine("b", 14))
    if away:
        site.server.stop()
    with Controller(Config.read(site.config), lambda x: 0, clock) as controller:
        assert "this machine's clock" in until(lambda: controller.status()["error"])
        assert controller.step(ROW).command == 13


def test_reordered_inputs_stop_the_model_until_the_application_agrees(site):
    swapped = Signature("regression", INPUTS[::-1], heater().outputs)
    with running(site, affine("a", 12)) as controller:
        site.publish(affine("b", 1, signature=swapped), signature=swapped)
        settled(site, controller)
        assert controller.step(ROW).reason == "no_model"
        assert "have last (MW) where controller.yaml has demand" in controller.status()["error"]


def test_step_opens_no_file_or_socket_and_the_library_stays_light(site):
    site.publish(affine("a", 12))
    site.pull()
    script = """
import sys, threading
import interlock.controller.signature
assert not {"onnxruntime", "tuf"} & set(sys.modules)
from interlock.controller import Controller
with Controller.from_config(sys.argv[1], lambda x: 0) as controller:
    events, me = [], threading.get_ident()
    sys.addaudithook(lambda name, _: threading.get_ident() == me and events.append(name))
    for demand in range(-20, 20):
        controller.outcome(controller.step([demand, 10]), 1.0)
    assert not events, events
assert not {"torch", "scipy", "onnx", "pydantic", "click", "interlock.artifacts"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, site.config], check=True)


def test_a_masked_reading_never_reaches_the_model_and_a_fallback_must_be_finite(site):
    answers = iter([0.5, NAN])
    site.publish(affine("a", 12))
    site.pull()
    with start(site, lambda x: next(answers)) as controller:
        assert controller.step(np.ma.array(ROW, mask=[0, 0])).source == "model"
        assert controller.step(np.ma.array(ROW, mask=[1, 0])).reason == "non_finite_input"
        decision = controller.step([NAN, 10])
        assert (decision.reason, decision.command.tolist()) == ("fallback_error", [0.5])


def test_an_outcome_may_come_by_name_and_no_model_acts_after_close(site):
    with running(site, affine("a", 12)) as controller:
        controller.outcome(decision := controller.step(ROW), {"power": 13.5})
        controller.outcome(decision, {"powr": 13.5})
    assert controller.status()["drops"] == 1
    assert [13.5] in [row for each in site.batches() if each.measured is not None for row in each.measured.tolist()]
    assert controller.step(ROW).reason == "no_model"
