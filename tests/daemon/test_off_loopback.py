"""The daemon listens on every address, so it asks for TLS and tokens. The tests reach it at 127.0.0.1 only."""

import base64
import hashlib
import http.client
import ssl
from collections import Counter

import pytest
import urllib3
from sites import SLOT, Site, free_port

from interlock.controller.config import Config
from interlock.controller.puller import Puller
from interlock.daemon.access import BURST, READERS, RateLimit

PAGES = ("/", "/metrics", f"/slots/{SLOT}", "/reports/0123456789ab")


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    port = free_port()
    with Site(tmp_path_factory.mktemp("far"), listen=f"0.0.0.0:{port}").start() as site:
        site.port, site.url = port, f"https://127.0.0.1:{port}"
        pem = site.call("/enroll", slot=SLOT, name="first", url=site.url)["certificate"]
        pin = hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).hexdigest()
        with urllib3.HTTPSConnectionPool("127.0.0.1", port, cert_reqs="CERT_NONE", assert_fingerprint=pin) as pool:
            site.web = pool
            yield site


def status(site, path, authorization=None):
    headers = {"Authorization": authorization} if authorization else {}
    return site.web.request("GET", path, headers=headers, retries=False).status


def token(site, slot, name):
    return site.call("/enroll", slot=slot, name=name, url=site.url)["token"]


def test_only_healthz_is_open_and_nothing_is_served_in_the_clear(far):
    assert status(far, "/healthz") == 200
    for path in (*PAGES, f"/releases/{SLOT}/metadata/timestamp.json"):
        assert {status(far, path, each) for each in (None, "Bearer wrong", "Basic !!", "Bearer \xe9")} == {401}, path
    plain = http.client.HTTPConnection("127.0.0.1", far.port, timeout=10)
    plain.request("GET", "/healthz")
    with pytest.raises((http.client.HTTPException, ConnectionError)):
        plain.getresponse()
    plain.close()


def test_a_readers_token_reads_pages_and_no_release_until_it_is_revoked(far):
    reader, rig = token(far, READERS, "prometheus"), token(far, SLOT, "rig")
    assert status(far, "/metrics", f"Bearer {reader}") == 200
    assert status(far, "/", f"Basic {base64.b64encode(f'me:{reader}'.encode()).decode()}") == 200
    assert status(far, f"/releases/{SLOT}/metadata/timestamp.json", f"Bearer {reader}") == 403
    assert {status(far, path, f"Bearer {rig}") for path in PAGES} == {403}
    far.call("/revoke", slot=READERS, name="prometheus", reason="a test")
    assert status(far, "/metrics", f"Bearer {reader}") == 401


def test_an_enrolled_controller_pulls_through_the_pinned_certificate(far, tmp_path):
    enrolled = far.run("enroll", SLOT, "pinned", "--out", tmp_path / "rig", "--url", far.url)
    assert enrolled.returncode == 0, enrolled.stderr
    puller = Puller(Config.read(tmp_path / "rig" / "controller.yaml"))
    assert puller.pull().release.slot == SLOT
    puller.link.close()


def test_a_bucket_lets_a_burst_through_and_then_only_its_rate():
    limit = RateLimit()
    allowed = [limit.allows((SLOT, "loud")) for _ in range(int(3 * BURST))]
    assert all(allowed[: int(BURST)])
    assert not all(allowed)
    assert limit.allows((SLOT, "quiet"))


@pytest.mark.slow
def test_a_client_that_floods_is_slowed_and_the_others_are_not(far):
    loud, quiet, answers = token(far, SLOT, "loud"), token(far, SLOT, "quiet"), Counter()
    path = f"/releases/{SLOT}/metadata/absent.json"
    while not answers[429] and answers.total() < 20 * BURST:
        answers[status(far, path, f"Bearer {loud}")] += 1
    assert answers[404] >= BURST
    assert answers[429]
    assert status(far, path, f"Bearer {quiet}") == 404
