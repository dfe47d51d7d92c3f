"""Where the user's command listens, and the same command on loopback for a trial."""

import errno
import socket

from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.records.errors import InputError
from perwatt.records.settings import UNSET

LOOPBACK = "127.0.0.1"
# These flags only change how clients reach the server, so a trial drops them.
_ACCESS_FLAGS = ("uds", "api-prefix", "reuse-port", "enable-ssl-refresh")


def engine_port(command: Command) -> int | None:
    """The port that the command tells the engine to listen on."""
    named = command.flags.get("port")
    if named is None and command.spec.port_variable:
        named = command.variable(command.spec.port_variable)
    if named is not None and not (str(named).isdecimal() and int(named) < 65536):
        raise InputError(f'The command\'s port "{named}" is not a number up to 65535.')
    return int(named or 0) or None


def public_address(command: Command) -> tuple[str, int | None]:
    """The host and port at which clients reach it. The port is None where the command names none."""
    port = engine_port(command)
    if command.docker and not command.docker.on_host_network:
        return command.docker.published(port or command.spec.port) or (LOOPBACK, None)
    return str(command.flags.get("host") or command.spec.host), port


def why_not_routable(command: Command) -> str | None:
    """Why its clients could not reach a router that took the engine's address."""
    if any(name.startswith("ssl-") for name in command.flags):
        return "the engine serves TLS, and the router that would take its address speaks only plain HTTP"
    flag = next((name for name in ("uds", "api-prefix") if name in command.flags), None)
    return flag and f"clients reach the engine through --{flag}, which the router that would take its place lacks"


def on_loopback(command: Command, port: int) -> Command:
    given = command
    for name in command.flags:
        if name in _ACCESS_FLAGS or name.startswith("ssl-"):
            command = command.with_flag(name, UNSET)
    variable = command.spec.key_variable
    if variable and "config" in given.flags and "config" not in command.flags and (key := given.api_key):
        # The --config file has been expanded into flags, and its API key must not show in `ps`.
        command = command.with_flag("api-key", UNSET).with_env(variable, key)
    host = LOOPBACK
    if docker := command.docker:
        # A reverse proxy would find the trial by its labels and aliases, and send it live traffic.
        docker = docker.without("publish", "publish-all", "network-alias", "ip", "ip6", "label", "l", "label-file")
        if not docker.on_host_network:  # Inside its own network it must listen everywhere; only loopback is published.
            inner = engine_port(command) or command.spec.port
            docker, host, port = docker.with_option("publish", f"{LOOPBACK}:{port}:{inner}"), "0.0.0.0", inner
    return replace(command, docker=docker).with_flag("host", host).with_flag("port", port)


def without_port(command: Command) -> Command:
    """The command without its host port, so that a trial gives it a free one."""
    if command.docker and not command.docker.on_host_network:
        return replace(command, docker=command.docker.without("publish"))
    return command.with_flag("port", 0)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def port_in_use(port: int) -> bool:
    """Binding finds a listener on any address. Connecting finds a port that Docker forwards with no listener."""
    for family, anywhere in [(socket.AF_INET, ""), (socket.AF_INET6, "::")]:
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((anywhere, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0
