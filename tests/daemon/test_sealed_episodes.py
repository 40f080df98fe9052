import pytest
from closed_loop import PLANT, pusher
from sites import Site, until

pytestmark = pytest.mark.slow


def test_single_look_episodes_replay_bit_for_bit_and_refuse_a_second_model(tmp_path):
    with Site(tmp_path) as site:
        waived = ("accuracy", "calibration", "envelope", "parity", "abstention", "reproducibility")
        rollout = {"env": "plant:Line", "options": {"wind": 0.2}, "horizon": 50, "repeats": 2}
        site.fields = {"name": site.fields["name"]}
        site.edit(
            inputs=[{"name": "x", "count": 2, "range": [-99, 99]}],
            outputs=[{"name": "push", "limits": [-2, 2]}],
            gates={name: {"waive": "not under test"} for name in waived} | {"rollout": rollout},
            looks={"budget": 1},
        )
        site.slot_file.with_name("plant.py").write_text(PLANT)
        site.start().drop("first.onnx", pusher(gain=-0.2).onnx)
        first = site.reaches("first.onnx", "STAGING", "SHADOW")["id"]
        site.drop("second.onnx", pusher(gain=-0.3).onnx)
        second = site.reaches("second.onnx", "RECEIVED")["id"]
        until(lambda: "looks are spent" in (site.show(second)["progress"] or ""))
        assert len(site.records("look")) == 1
        replayed = site.run("replay", first)
        assert replayed.returncode == 0, replayed.stdout + replayed.stderr
        site.slot_file.with_name("plant.py").write_text(
            PLANT.replace("normal(0, self.wind)", "normal(1e-6, self.wind)")
        )
        assert site.run("replay", first).returncode != 0
