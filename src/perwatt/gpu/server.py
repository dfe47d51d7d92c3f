"""Where the server behind a URL runs: on this machine or not, and as which processes."""

import ipaddress
import socket
from contextlib import suppress

import psutil
from msgspec import Struct

from perwatt.net.url import parse_url

_TUNNELS = ("ssh", "sshd", "sshd-session", "autossh", "kubectl", "oc", "cloudflared", "session-manager-plugin")


class LocalServer(Struct, frozen=True):
    pids: list[int]  # those that listen; empty where they belong to another user
    visible: str | None  # their CUDA_VISIBLE_DEVICES


def local_server(url: str) -> LocalServer | None:
    """None for a server on another machine, also where a tunnel brings it to a port of this one."""
    if (parsed := parse_url(url)) is None:
        return None
    addresses = _addresses(parsed.host)
    if not addresses or not all(map(_is_own, addresses)):
        return None
    pids, visible = _listeners(addresses, parsed.port), None
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.name() in _TUNNELS:
                return None
            visible = process.environ().get("CUDA_VISIBLE_DEVICES", visible)
    return LocalServer(pids, visible)


def _addresses(host: str) -> set[str]:
    try:
        return {str(found[4][0]).partition("%")[0] for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()


def _is_own(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    own = {entry.address.partition("%")[0] for entries in psutil.net_if_addrs().values() for entry in entries}
    return parsed.is_loopback or parsed.is_unspecified or address in own


def _listeners(addresses: set[str], port: int) -> list[int]:
    try:
        sockets = psutil.net_connections("tcp")
    except psutil.Error:
        return []
    wanted = {(address, port) for address in (*addresses, "0.0.0.0", "::")}
    return sorted({s.pid for s in sockets if s.pid and s.status == psutil.CONN_LISTEN and tuple(s.laddr) in wanted})
