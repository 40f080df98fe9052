import base64
import http.server
import json
import signal
import threading
import time
import urllib.request

import pytest
import standardwebhooks
from sites import Site, until

from interlock.artifacts.errors import BadConfig
from interlock.daemon.webhook import read_key

KEY = b"0123456789abcdef0123456789abcdef"
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.server.tries.append((self.path, dict(self.headers), body))
        if status is None:
            self.server.released.wait(30)
            return
        if status == 204:
            self.server.accepted.append(standardwebhooks.Webhook(SECRET).verify(body, dict(self.headers))["data"])
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hooked(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.status, server.tries, server.accepted, server.released = 204, [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        (tmp_path / "secret").write_text(SECRET + "\n")
        url = f"http://127.0.0.1:{server.server_port}/private?x=1"
        with Site(tmp_path, webhook={"url": url, "secret": "secret"}) as site:
            yield site, server
        server.released.set()
        server.shutdown()


def refuse(site, name):
    (site.inbox / name).symlink_to("/nowhere")
    site.reaches(name, "QUARANTINE")


def test_each_transition_arrives_signed_and_in_order_across_refusals_and_a_crash(hooked):
    site, receiver = hooked
    site.start()
    refuse(site, "first")
    until(lambda: receiver.accepted)
    receiver.status = 307
    refuse(site, "second")
    refuse(site, 'third "é"')
    until(lambda: len(receiver.tries) >= 3 and "webhook" in site.alerts())
    assert site.alerts()["webhook"].endswith("127.0.0.1 answered 307")
    with urllib.request.urlopen(f"{site.url}/metrics") as page:
        assert b"interlock_webhook_backlog 2.0" in page.read()
    site.stop(signal.SIGKILL)
    receiver.status = 204
    site.start()
    until(lambda: len(receiver.accepted) >= 3 and not site.alerts())
    assert [(each["name"], each["to"]) for each in receiver.accepted] == [
        (name, "QUARANTINE") for name in ("first", "second", 'third "é"')
    ]
    assert [each["sequence"] for each in receiver.accepted] == [each.seq for each in site.records("transition")]
    assert {path for path, _, _ in receiver.tries} == {"/private?x=1"}
    assert len({headers["webhook-id"] for _, headers, _ in receiver.tries}) == 3
    assert "private" not in site.log.read_text()
    _, headers, body = receiver.tries[0]
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(SECRET).verify(body.replace(b"QUARANTINE", b"PROMOTED"), headers)


def test_a_receiver_that_never_answers_holds_up_neither_verdicts_nor_a_stop(hooked):
    site, receiver = hooked
    receiver.status = None
    site.start()
    refuse(site, "first")
    until(lambda: receiver.tries)
    refuse(site, "second")
    assert site.stop() == 0
    assert "timed out" not in site.log.read_text()
    receiver.status = 204
    site.start()
    until(lambda: len(receiver.accepted) == 2)


def test_a_webhook_that_is_added_later_starts_from_the_present(hooked):
    site, receiver = hooked
    with_hook = site.config.read_text()
    site.config.write_text(with_hook[: with_hook.index("webhook:")])
    site.start()
    refuse(site, "before")
    time.sleep(0.1)
    site.config.write_text(with_hook)
    site.call("/slot", slot="heater")
    refuse(site, "after")
    until(lambda: receiver.accepted)
    assert json.loads(receiver.tries[0][2])["data"]["name"] == "after"


@pytest.mark.parametrize("content", [KEY, KEY + b"\r\n", b"\xef\xbb\xbf " + KEY, SECRET.encode().rstrip(b"=")])
def test_a_secret_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    assert read_key(tmp_path / "secret") == KEY


@pytest.mark.parametrize("content", [b"", b"short", KEY + b"\n" + KEY, KEY.decode().encode("utf-16"), b"whsec_a"])
def test_a_weak_or_unclear_secret_is_refused(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(BadConfig, match=r"webhook\.secret"):
        read_key(tmp_path / "secret")
