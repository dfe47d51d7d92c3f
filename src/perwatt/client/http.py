"""Addresses, and the small blocking calls around a run. No redirect is followed and no proxy is used."""

import base64
import contextlib
import functools
import http.client
import re
import ssl
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec
from msgspec import Struct

from perwatt.engines.address import server_root
from perwatt.records.errors import InputError, PerwattError
from perwatt.system.secrets import redact

MAX_BODY_BYTES = 64 << 20


class Unreachable(PerwattError):
    """Nothing answers at the address, or not yet."""


class Address(Struct, frozen=True, kw_only=True):
    secure: bool
    host: str
    port: int
    root: str  # the path above /v1
    query: str
    headers: dict[str, str]  # that every request carries

    def target(self, path: str) -> str:
        return f"{self.root}{path}{self.query}"


def address_of(url: str, api_key: str | None = None) -> Address:
    """The URL may lack its scheme, and may end in /v1 or in an endpoint."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        host = ""
    if not re.fullmatch(r"[\w.:%-]+", host) or parts.scheme not in ("http", "https"):
        raise InputError(f'"{redact(url)}" is not the URL of a server. Write it like http://localhost:8000.')
    headers = {"Host": (f"[{host}]" if ":" in host else host) + (f":{port}" if port else ""), "User-Agent": "perwatt"}
    if parts.username:
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        headers["Authorization"] = f"Basic {login}"
    elif api_key:
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("The API key holds a character that no header can carry. Check OPENAI_API_KEY.")
        headers["Authorization"] = f"Bearer {api_key}"
    return Address(
        secure=parts.scheme == "https",
        host=host,
        port=port or (443 if parts.scheme == "https" else 80),
        root=quote(server_root(parts.path), safe="/%:@"),
        query=f"?{quote(parts.query, safe='=&%+')}" if parts.query else "",
        headers=headers,
    )


@functools.cache
def tls() -> ssl.SSLContext:
    """SSL_CERT_FILE names a private authority."""
    return ssl.create_default_context()


def call(address: Address, path: str, body: Any = None, *, timeout_s: float = 10.0) -> tuple[int, bytes]:
    """GET, or POST where there is a body. Returns the status and the reply."""
    connection = (
        http.client.HTTPSConnection(address.host, address.port, timeout=timeout_s, context=tls())
        if address.secure
        else http.client.HTTPConnection(address.host, address.port, timeout=timeout_s)
    )
    try:
        with contextlib.closing(connection):
            if body is None:
                connection.request("GET", address.target(path), headers=address.headers)
            else:
                headers = address.headers | {"Content-Type": "application/json"}
                connection.request("POST", address.target(path), msgspec.json.encode(body), headers)
            response = connection.getresponse()
            return response.status, response.read(MAX_BODY_BYTES)
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or str(error)[:80].strip() or type(error).__name__
        raise Unreachable(f"No answer from {address.headers['Host']}: {cause}.") from None


def as_object(data: bytes) -> dict[str, Any]:
    """Empty for anything but a JSON object."""
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def ask(address: Address, path: str, body: Any = None, *, timeout_s: float = 10.0) -> dict[str, Any]:
    """For an endpoint that a server may well lack: empty on any failure."""
    try:
        status, data = call(address, path, body, timeout_s=timeout_s)
    except Unreachable:
        return {}
    return as_object(data) if status == 200 else {}
