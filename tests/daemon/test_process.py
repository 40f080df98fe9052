import os
import signal
import socket

import pytest
from sites import SLOT, until


class Systemd:
    """The other end of $NOTIFY_SOCKET."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.settimeout(30)

    def next(self, key):
        for _ in range(300):
            fields = dict(line.split("=", 1) for line in self.socket.recv(4096).decode().split("\n"))
            if key in fields:
                return fields
        pytest.fail(f"no {key} was sent")


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_of_readiness_pings_reloads_and_the_stop(site, abstract):
    address = f"@interlock-test-{os.getpid()}" if abstract else str(site.folder / "n")
    systemd = Systemd(address)
    with systemd.socket:
        site.start(NOTIFY_SOCKET=address, WATCHDOG_USEC="600000")
        assert systemd.next("READY")["STATUS"] == "0 of 1 slots live, 0 at the gates, 0 to approve; no alerts"
        assert (site.state.releases / SLOT / "metadata" / "timestamp.json").exists()
        assert systemd.next("WATCHDOG")["WATCHDOG"] == systemd.next("WATCHDOG")["WATCHDOG"] == "1"

        policy = site.call("/slot", slot=SLOT)
        site.edit(promotoin="auto")
        site.process.send_signal(signal.SIGHUP)
        systemd.next("RELOADING")
        assert "the old config stays in force" in systemd.next("READY")["STATUS"]
        assert site.call("/slot", slot=SLOT) == policy

        del site.fields["promotoin"]
        site.edit(promotion="auto")
        site.process.send_signal(signal.SIGHUP)
        assert systemd.next("READY")["STATUS"].endswith("no alerts")
        assert site.records("policy")[-1].body != policy
        assert site.stop() == 0
        systemd.next("STOPPING")


def test_the_journal_gets_a_priority_and_a_name_cannot_forge_a_line(site):
    site.log.touch()
    site.start(JOURNAL_STREAM=f"{site.log.stat().st_dev}:{site.log.stat().st_ino}")
    (site.inbox / "a\n<2>forged\x1b[31m").symlink_to("/nowhere")
    site.edit(unknown=1)
    until(lambda: "QUARANTINE" in site.log.read_text() and "<4>site: the old config" in site.log.read_text())
    site.stop()
    assert {line[:3] for line in site.log.read_text().splitlines()} == {"<4>", "<6>"}
    assert "\x1b" not in site.log.read_text()
