"""The one URL parser. Callers add their own limits, and say in their own words what they expected."""

import re
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct


class Url(Struct, frozen=True):
    parts: SplitResult  # as written, with a scheme added if there was none
    host: str  # in ASCII, and without the brackets of an IPv6 address

    @property
    def secure(self) -> bool:
        return self.parts.scheme == "https"

    @property
    def port(self) -> int:
        return self.parts.port or (443 if self.secure else 80)

    @property
    def authority(self) -> str:
        """The value for a Host header. It has a port only if the URL has one."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.parts.port}" if self.parts.port else host


def with_scheme(text: str) -> str:
    return text if "://" in text else f"http://{text}"


def is_address(text: str) -> bool:
    """Where a file's name could stand too: a URL, or a host with a port."""
    return "://" in text or bool(re.match(r"[\w.-]+:\d{1,5}(/|$)", text))


def parse_url(text: str) -> Url | None:
    """None unless it is an HTTP or HTTPS URL with a host, and a port from 1 to 65535 or no port."""
    try:
        parts = urlsplit(with_scheme(text.strip()))
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        return None
    usable = parts.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", host) and port != 0
    return Url(parts, host) if usable else None
