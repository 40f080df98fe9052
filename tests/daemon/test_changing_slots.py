"""Edits that are refused and then mended, a regime that grows, and a watch whose failure grows worse."""

import onnx
import pytest
import yaml
from sites import SLOT, Site, batch, model, plant, until

from interlock.artifacts.errors import BadConfig, Refused
from interlock.controller import Controller, traffic
from interlock.daemon.configuration import Configuration


def send(site, body):
    site.client.post(f"/slots/{SLOT}/traffic", body, traffic.BINARY)


def loaded(site):
    site.state.create()
    config = Configuration(site.config)
    config.load()
    assert not config.changed(settled=False)
    return config


def test_mending_a_profile_that_never_loaded_is_noticed(site):
    config, profile = loaded(site), site.folder / "strict.yaml"
    profile.write_text("looks: {budget: many}\n")
    site.edit(profile="../strict.yaml")
    with pytest.raises(BadConfig, match="budget"):
        config.load()
    profile.write_text("looks: {budget: 45}\n")
    assert config.changed(settled=False)
    assert config.load().slots[0].slot.looks.budget == 45
    assert not config.changed(settled=False)


@pytest.mark.parametrize("before", [None, "def broken(:"])
def test_mending_a_simulator_that_never_loaded_is_noticed(site, before):
    module = site.slot_file.with_name("plant.py")
    if before:
        module.write_text(before)
    site.edit(gates={"rollout": {"env": "plant:Tank"}})
    config = loaded(site)
    module.write_text("class Tank: ...")
    assert config.changed(settled=False)


def test_nothing_promotes_itself_while_an_edit_is_refused(tmp_path):
    with Site(tmp_path, {"promotion": "auto"}).start() as site:
        site.drop("a.onnx", model())
        site.reaches("a.onnx", "SHADOW")
        site.slot_file.write_text(yaml.safe_dump(site.fields | {"promotion": "opertor"}))
        until(lambda: site.alerts().get("config"))
        send(site, batch(3000, 7))
        until(lambda: site.records("trial"))
        assert site.call("/slot", slot=SLOT) and site.show("a.onnx")["state"] == "SHADOW"
        site.edit()
        site.reaches("a.onnx", "PROMOTED")


def test_a_wider_regime_gives_the_incumbent_no_inputs_that_it_was_not_validated_on(tmp_path):
    def reasons():
        return [controller.step([density, 5]).reason for density in (2.5, 5, 9)]

    with Site(tmp_path, {"promotion": "auto"}).start() as site:
        site.drop("a.onnx", model())
        site.reaches("a.onnx", "SHADOW")
        send(site, batch(3000, 7))
        site.reaches("a.onnx", "PROMOTED")
        site.edit(inputs=[each | {"regime": [3, 10]} for each in site.fields["inputs"]])
        assert site.run("enroll", SLOT, "rig", "--out", tmp_path / "rig").returncode == 0
        with Controller.from_config(tmp_path / "rig" / "controller.yaml", lambda x: 0) as controller:
            until(lambda: controller.model)
            assert reasons() == ["outside_regime", "admitted", "outside_regime"]
        watch = until(lambda: [each for each in site.show("a.onnx")["trials"][1:] if each["evidence"]["samples"] == 3])
        assert watch[0]["evidence"]["rejections"] == {"outside_regime": 2}


def test_a_watch_that_has_failed_on_age_still_rolls_back_on_error(tmp_path):
    watch = {"rollback": True, "window": 1000, "max_age": "1ms"}
    with Site(tmp_path, {"promotion": "auto", "watch": watch}).start() as site:
        site.drop("a.onnx", model())
        site.reaches("a.onnx", "SHADOW")
        send(site, batch(3000, 7))
        assert "promoted" in until(lambda: site.alerts().get("watch"))
        assert site.show("a.onnx")["state"] == "PROMOTED"
        x, y = plant(3000, 8)
        send(site, traffic.Batch("late", range(3000), x, y[:, None], measured=y[:, None] + 2).encode())
        assert "failed its watch" in site.reaches("a.onnx", "QUARANTINE", seconds=20)["reason"]


def test_an_approval_waits_for_the_traffic_before_it_and_a_new_stamp_does_not_make_a_new_model(site):
    site.start().drop("a.onnx", model())
    site.reaches("a.onnx", "SHADOW")
    send(site, batch(3000, 7))
    until(lambda: site.show("a.onnx")["awaits_approval"])
    x, y = plant(60_000, 8)
    send(site, traffic.Batch("late", range(len(x)), x, y[:, None], measured=y[:, None] + 2).encode())
    with pytest.raises(Refused, match="is in QUARANTINE"):
        site.call("/approve", candidate="a.onnx", reason="it had passed")
    stamped = onnx.load_from_string(model())
    stamped.producer_version = stamped.graph.node[0].name = "2"
    onnx.helper.set_model_props(stamped, {"exported": "tonight"})
    site.drop("b.onnx", stamped.SerializeToString())
    assert "the same model as" in site.reaches("b.onnx", "QUARANTINE", "SHADOW")["reason"]


def test_an_enrolment_with_a_bad_url_leaves_the_old_token_alone(site):
    site.start().call("/enroll", slot=SLOT, name="rig", url=None)
    with pytest.raises(BadConfig, match="must be https"):
        site.call("/enroll", slot=SLOT, name="rig", url="http://daemon.invalid:9464")
    assert len(site.records("enrolled")) == 1
