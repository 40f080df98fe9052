"""The rules for names and addresses that the daemon and its controllers share."""

import ipaddress
import re
from urllib.parse import urlsplit

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"


def checked_name(text: str) -> str:
    """Slots and controllers are named in paths, URLs and metric labels. Raises ValueError."""
    if not re.fullmatch(NAME_PATTERN, text):
        raise ValueError("use up to 63 ASCII letters, digits, dots, dashes and underscores, from a letter or a digit")
    return text


def checked_url(text: str, private: bool) -> str:
    """`private` is for an address that is sent the token. Raises ValueError."""
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query or parts.username:
        raise ValueError("write it like https://host:9464")
    if private and parts.scheme == "http" and not is_loopback(parts.hostname):
        raise ValueError("off loopback it must be https, or the token and the traffic would travel in the clear")
    return text.rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
