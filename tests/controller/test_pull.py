import datetime
import json
import shutil
import ssl
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from faulty_disk import crashes, needs_x86
from release_site import TOKEN, Server, affine, heater, with_golden_of
from sites import until

from interlock.artifacts.keys import make_keys
from interlock.artifacts.releases import LIFETIME, Repository
from interlock.controller import Controller
from interlock.controller.config import BadControllerConfig, Config
from interlock.controller.installed import Shelf
from interlock.controller.release import FORMAT, Release
from interlock.controller.sidecar import pull
from interlock.controller.trust import Unreachable

A, B, C = affine("a", 12), affine("b", 14), affine("c", 16)


def install(site, *models, **more):
    for model in models:
        site.publish(model, **more)
        installed = site.pull()
    return installed


def on_disk(site):
    path = site.machine / "current" / "model.onnx"
    return next(model.id for model in (A, B, C) if model.content[0] == path.read_bytes()) if path.exists() else None


def serve(site, folder):
    shutil.rmtree(site.folder / "releases" / "heater")
    shutil.copytree(folder, site.folder / "releases" / "heater")


def flip(pattern):
    def fault(site):
        site.publish(B)
        path = max((site.folder / "releases" / "heater").glob(pattern), key=lambda path: path.stat().st_mtime_ns)
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    return fault


def replayed(site):
    serve(site, site.folder / "old")


def expired(site):
    site.publish(B, now=time.time() - LIFETIME - 5)


def other_slot(site):
    Repository(site.folder / "other", "arm", site.keys).publish(site.release(B, slot="arm"), time.time() + 3600)
    serve(site, site.folder / "other" / "arm")


def wrong_key(site):
    keys = make_keys(site.folder / "other-keys", time.time())
    Repository(site.folder / "other", "heater", keys).publish(site.release(B), time.time() + 3600)
    serve(site, site.folder / "other" / "heater")


def cut_download(site):
    site.publish(B)
    site.server.cut = "model.onnx"


def newer_format(site):
    class Newer(Release):
        def to_json(self):
            return super().to_json() | {"format": FORMAT + 1}

    site.repository.publish(Newer(**vars(site.release(B))), time.time())


def not_onnx(site):
    site.publish(replace(B, files=(B.files[1], B.files[1]), content=(B.content[1], B.content[1])))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (flip("targets/*.model.onnx"), "model.onnx differs from the file that was signed"),
        (flip("targets/*.golden.json"), "golden.json differs"),
        (flip("targets/*.release.json"), "release.json differs"),
        (flip("metadata/*.targets.json"), "metadata is damaged"),
        (flip("metadata/*.snapshot.json"), "metadata is damaged"),
        (flip("metadata/timestamp.json"), "interlock: the release"),
        (replayed, "an older release was offered again"),
        (expired, "has expired"),
        (other_slot, "is for the slot arm"),
        (wrong_key, "signature of a trusted key"),
        (cut_download, "model.onnx did not arrive whole"),
        (lambda site: site.publish(with_golden_of(B, A)), "golden vector 0 fails"),
        (lambda site: site.publish(replace(B, max_latency=1e-9)), "at p99 on this machine"),
        (newer_format, "upgrade Interlock"),
        (not_onnx, "cannot run it"),
    ],
)
def test_a_bad_release_leaves_the_model_running_and_the_next_good_one_is_taken(site, capsys, fault, message):
    install(site, affine("first", 1))
    shutil.copytree(site.folder / "releases" / "heater", site.folder / "old")
    install(site, A)
    shutil.copytree(site.folder / "releases" / "heater", site.folder / "good")
    fault(site)

    assert pull(site.config, once=True) == 1
    assert message in capsys.readouterr().err
    assert on_disk(site) == "a"
    with Controller.from_config(site.config, lambda x: 0) as controller:
        until(lambda: message.removeprefix("interlock: ") in controller.status()["error"])
        assert controller.step([1, 10]).command == 13
        site.server.cut = None
        serve(site, site.folder / "good")
        site.publish(C)
        until(lambda: controller.step([1, 10]).command == 17)


def test_a_model_within_its_latency_limit_reports_what_was_measured(site):
    assert 0 < install(site, replace(A, max_latency=0.05)).latency < 0.05


def test_an_idle_poll_is_one_request_on_one_connection_and_writes_nothing(site):
    site.publish(A)
    puller = site.puller()
    puller.pull()
    stamp = puller.shelf.stamp()
    site.server.requests.clear()
    for _ in range(5):
        puller.pull()
    assert len(site.server.requests) == 5
    assert len(set(site.server.requests)) == 1
    site.repository.renew(time.time() + 86400)
    puller.pull()
    assert puller.shelf.stamp() == stamp


def test_a_revert_holds_until_resumed_and_lets_a_newer_model_in(site):
    install(site, A, B)
    assert (pull(site.config, revert=True), on_disk(site)) == (0, "a")
    install(site, B, signature=heater(limit=30))
    assert (pull(site.config, once=True), on_disk(site)) == (0, "a")
    assert site.server.reports[-1].items() >= {"model": "a", "held": True, "in_step": False}.items()
    assert install(site, C).model == C
    assert install(site, B).model == C
    assert (pull(site.config, resume=True), on_disk(site)) == (0, "b")


def test_reverts_go_back_to_no_model_and_never_forward_to_a_rolled_back_one(site):
    install(site, A, B, C, B)
    site.server.stop()
    assert [(pull(site.config, revert=True), on_disk(site)) for _ in range(3)] == [(0, "a"), (0, None), (1, None)]


def test_no_model_is_obeyed_and_a_withdrawn_one_goes_even_if_its_successor_fails(site):
    install(site, A, B)
    assert install(site, with_golden_of(C, A), withdrawn=("b",)).model == A
    assert (install(site, None).model, on_disk(site)) == (None, None)
    assert install(site, with_golden_of(C, A)).model is None


def test_only_the_named_controllers_take_a_canary_and_they_drop_it_when_it_is_withdrawn(site):
    other = site.enrol("other")
    installed = install(site, A, canary=B, canary_controllers=("rig",))
    assert (installed.model, installed.canary, site.pull(other).model) == (B, True, A)
    assert install(site, A).model == A
    assert site.puller().revert().model is None


@pytest.mark.parametrize("name", ["model.onnx", "golden.json", "manifest.json"])
def test_damage_on_the_machine_is_never_run_and_the_next_pull_mends_it(site, name):
    install(site, A)
    (site.machine / "current" / name).write_bytes(B.content[0])
    site.server.refuse = 503
    with Controller.from_config(site.config, lambda x: 0) as controller:
        assert controller.step([1, 10]).reason == "no_model"
        assert "damaged" in controller.status()["error"]
        site.server.refuse = None
        until(lambda: controller.step([1, 10]).command == 13)


def test_a_folder_copied_without_its_links_still_updates(site):
    install(site, A)
    copy = shutil.copytree(site.machine, site.folder / "copy") / "controller.yaml"
    site.publish(B)
    assert site.pull(copy).model == B
    assert site.puller(copy).revert().model == A


@needs_x86
@pytest.mark.parametrize("reverts", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_swap_survives_a_crash_at_any_write(site, reverts):
    install(site, A, B)
    site.publish(C, signature=heater(limit=30))
    seen = set()
    for _ in crashes(site.machine, lambda: site.puller().revert() if reverts else site.pull()):
        shelf = Shelf(site.machine)
        installed = shelf.read()
        assert shelf.intact(installed.model)
        seen.add((on_disk(site), installed.model.id, installed.release.serial, len(installed.held)))
        assert site.pull().model == C
    assert seen == {("b", "b", 2, 0), ("a", "a", 2, 1) if reverts else ("c", "c", 3, 0)}


def test_a_trickle_is_given_up_on(site):
    site.config.write_text(site.config.read_text() + "timeout: 300ms\n")
    site.publish(A)
    site.server.trickle = True
    with pytest.raises(Unreachable, match=r"bytes a second|timed out"):
        site.pull()


def test_a_mirror_is_never_sent_the_token(site):
    mirror = Server(site.folder / "releases")
    site.config.write_text(site.config.read_text() + f"releases_url: {mirror.url}/releases/\n")
    site.publish(A)
    assert (pull(site.config, once=True), on_disk(site)) == (0, "a")
    mirror.stop()
    assert {token for _, token, _ in mirror.requests} == {None}
    assert (site.server.requests, site.server.reports[-1]["model"]) == ([], "a")


def self_signed(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=daemon")
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(pem + secret)
    return pem


def test_only_the_pinned_certificate_is_sent_the_token(site):
    pem, context = self_signed(site.folder / "tls.pem"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(site.folder / "tls.pem")
    secure = Server(site.folder / "releases", context)
    site.publish(A)
    for certificate in (None, self_signed(site.folder / "other.pem")):
        with pytest.raises(Unreachable, match=r"certificate verify failed|Fingerprints did not match"):
            site.pull(site.enrol("far", url=secure.url, certificate=certificate))
    assert secure.requests == []
    assert site.pull(site.enrol("far", url=secure.url, certificate=pem)).model == A
    secure.stop()
    assert secure.requests[0][1] == f"Bearer {TOKEN}"


def test_the_sidecar_follows_releases_and_reports_what_the_application_loaded(site):
    site.publish(A)
    command = [sys.executable, "-c", "from interlock.controller.sidecar import main; main()", "pull"]
    with subprocess.Popen(command, cwd=site.machine, stdout=subprocess.PIPE, text=True) as sidecar:
        try:
            until(lambda: site.server.reports)
            (site.machine / "loaded.json").write_text(json.dumps({"serial": 1, "model": "a"}))
            site.publish(B)
            until(lambda: on_disk(site) == "b" and not site.server.reports[-1]["in_step"])
            assert site.server.reports[-1]["model"] == "a"
            (site.machine / "loaded.json").write_text(json.dumps({"serial": 2, "model": "b"}))
            until(lambda: site.server.reports[-1]["in_step"])
        finally:
            sidecar.terminate()
        assert sidecar.stdout.read().splitlines() == ["heater, release 1: run-a (a)", "heater, release 2: run-b (b)"]
    assert sidecar.returncode == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pol: 2", "did you mean 'poll'"),
        ("slot: again", "given twice"),
        ("timeout: .nan", "write a duration"),
        ("timeout: -1", "write a duration"),
        ("buffer: 0", "1 or more"),
        ("releases_url: mirror:80", "write it like"),
        ("certificate:", "needs one value"),
    ],
)
def test_a_wrong_setting_is_refused_by_key_and_line(site, line, message):
    text = site.config.read_text()
    site.config.write_text(text + line)
    with pytest.raises(BadControllerConfig, match=f"controller.yaml:{len(text.splitlines()) + 1}: .*{message}"):
        Config.read(site.config)
    assert pull(site.config, once=True) == 2


def test_a_token_is_never_set_up_to_travel_in_the_clear(site):
    with pytest.raises(BadControllerConfig, match="must be https"):
        site.enrol("far", url="http://daemon.invalid:9464")
