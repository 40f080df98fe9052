import subprocess

import pytest
from sites import COMMAND, SLOT, Site, model, until

from interlock.controller import Controller


@pytest.mark.slow
def test_an_enrolled_controller_follows_promotions_a_rotation_a_revert_and_a_rollback(tmp_path):
    config = tmp_path / "machine" / "controller.yaml"
    with Site(tmp_path / "site").start() as site:
        enrolled = site.run("enroll", SLOT, "rig", "--out", config.parent)
        assert enrolled.returncode == 0, enrolled.stderr
        with Controller.from_config(config, fallback=lambda x: 0.0) as controller:
            assert controller.step([5, 5]).reason == "no_model"
            first = site.promote("first.onnx", model(bias=0.1))
            until(lambda: controller.model == first, what=controller.status)
            assert site.run("rotate-keys", "--replace-root").returncode == 0
            second = site.promote("second.onnx", model())
            until(lambda: controller.model == second, what=controller.status)
            controller.outcome(decision := controller.step([5, 5]), 15.1)
            assert decision.command == pytest.approx(15)

            subprocess.run([COMMAND, "pull", "--config", config, "--revert"], check=True)
            until(lambda: controller.model == first, what=controller.status)
            rolled = site.run("rollback", SLOT, "--to", "none", "--reason", "a test", "--wait")
            assert rolled.returncode == 0, rolled.stderr
            assert controller.step([5, 5]).reason == "no_model"
        assert controller.status().items() >= {"error": "", "drops": 0, "in_step": True}.items()
