"""systemd's notify protocol: datagrams on the socket that $NOTIFY_SOCKET names. Without one, nothing is sent."""

import contextlib
import os
import socket


def notify(*lines: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        message = "\n".join(line.replace("\n", " ") for line in lines).encode(errors="replace")
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(message, socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)


def watchdog_period() -> float | None:
    """Seconds between pings, where systemd asks for them."""
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 3e6 if microseconds else None
