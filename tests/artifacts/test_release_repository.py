import shutil
import time

import pytest
from faulty_disk import crashes, needs_x86
from release_site import affine, site  # noqa: F401

from interlock.artifacts.errors import BadConfig, BadEnvironment
from interlock.artifacts.keys import has_keys, keys_folder, load_keys, make_keys, rotate_keys
from interlock.artifacts.releases import (
    KEPT_VERSIONS,
    LIFETIME,
    RENEW_AFTER,
    Repository,
    published_release,
    published_roots,
)
from interlock.controller.release import Refused

# ruff: noqa: F811

A, B = affine("a", 12), affine("b", 14)


def restore(saved, folder):
    shutil.rmtree(folder)
    shutil.copytree(saved, folder)


def reopened(site):
    return Repository(site.folder / "releases", "heater", load_keys(site.folder / "keys"))


def test_the_published_release_reads_back_unless_a_file_is_damaged(site):
    assert site.repository.published() is None
    release, folder = site.release(A, canary=B, canary_controllers=("rig",)), site.folder / "releases"
    site.repository.publish(release, time.time())
    assert (
        site.repository.published() == published_release(folder, "heater", published_roots(folder, "heater")) == release
    )
    next(folder.glob("*/targets/*.canary.onnx")).write_bytes(b"")
    assert site.repository.published() is None
    site.repository.publish(release, time.time())
    assert site.repository.published() == release


@needs_x86
def test_publishing_survives_a_crash_at_any_write(site):
    for _ in range(KEPT_VERSIONS):
        site.publish(A)
    release, seen = site.release(B), set()
    for nth in crashes(site.folder / "releases", lambda: site.repository.publish(release, time.time())):
        config = site.enrol(f"machine-{nth}")
        seen.add((site.repository.published().model.id, site.pull(config).model.id))
        site.repository.publish(release, time.time())
        assert site.pull(config).model == B
    assert seen == {("a", "a"), ("b", "b")}


def test_versions_rise_after_a_restore_and_when_the_clock_steps_back(site):
    site.publish(A, now=time.time() - 100)
    saved = shutil.copytree(site.folder / "releases", site.folder / "saved")
    for age in (90, 80, 70):
        site.publish(B, now=time.time() - age)
    site.pull()
    restore(saved, site.folder / "releases")
    site.serial = 1
    site.publish(A)
    assert site.pull().model == A
    site.publish(B, now=time.time() - 3600)
    assert site.pull().model == B


def test_renewal_revives_expired_metadata_and_is_otherwise_idle(site):
    now = time.time()
    site.publish(A, now=now - LIFETIME - 5)
    with pytest.raises(Refused, match="expired"):
        site.pull()
    assert site.repository.renew(now)
    assert site.pull().model == A
    assert site.repository.expiry()["timestamp"] == int(now) + LIFETIME
    assert not site.repository.renew(now + RENEW_AFTER - 5)


def test_renewal_does_not_sign_what_another_key_put_there(site):
    strange = make_keys(site.folder / "strange", time.time())
    Repository(site.folder / "releases", "heater", strange).publish(site.release(B), time.time())
    assert not site.repository.renew(time.time() + RENEW_AFTER)
    assert site.repository.published() is None


def test_old_files_are_pruned(site):
    site.publish(A)
    for _ in range(2 * KEPT_VERSIONS):
        site.publish(B)
    assert len(list((site.folder / "releases").glob("*/*/*"))) == 3 * KEPT_VERSIONS + 4


@pytest.mark.parametrize("replace_root", [False, True])
def test_controllers_follow_a_rotation_with_an_offline_root_and_then_refuse_the_old_key(site, replace_root):
    keys = site.folder / "keys"
    offline = (keys / "root.pem").rename(site.folder / "offline.pem")
    site.repository = old = reopened(site)
    site.publish(A)
    site.pull()
    before = shutil.copytree(site.folder / "releases", site.folder / "before")
    with pytest.raises(BadConfig, match="kept offline"):
        rotate_keys(keys, time.time())
    for _ in range(2):
        rotate_keys(keys, time.time(), offline, replace_root)
    assert reopened(site).renew(time.time())
    assert site.pull().model == A
    with pytest.raises(BadEnvironment, match="signing key is older"):
        site.publish(B)
    restore(before, site.folder / "releases")
    old.publish(site.release(B), time.time() + 60)
    with pytest.raises(Refused, match="trusted key"):
        site.pull()


@needs_x86
def test_a_rotation_survives_a_crash_at_any_write(site):
    keys, versions = site.folder / "keys", set()
    for _ in crashes(keys, lambda: rotate_keys(keys, time.time(), replace_root=True)):
        versions.add(rotate_keys(keys, time.time()).root.version)
    assert versions == {2, 3}


def test_keys_are_private_never_overwritten_and_found_among_credentials(site, monkeypatch):
    keys = site.folder / "keys"
    assert {path.stat().st_mode & 0o777 for path in keys.iterdir()} == {0o600}
    with pytest.raises(BadConfig, match="already has keys"):
        make_keys(keys, time.time())
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(keys))
    assert keys_folder(None, site.folder / "state") == keys
    (keys / "signing.json").write_text("{}")
    with pytest.raises(BadEnvironment, match="damaged"):
        load_keys(keys)


def test_keys_that_cannot_be_looked_for_are_not_taken_for_missing(tmp_path):
    (closed := tmp_path / "keys").symlink_to(closed)
    assert not has_keys(tmp_path / "absent")
    with pytest.raises(OSError, match="symbolic links"):
        has_keys(closed)
