"""Letting the replies in flight finish when a server is stopped. A paced server has more of them at any moment."""

import math

from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.engines.flags import whole_number

# A drain runs at full speed and ends with the last reply, so a generous limit costs nothing.
SHORTEST_DRAIN_S = 300
EXIT_S = 30  # for the engine to exit after its drain


def drain_s(command: Command, longest_reply_s: float) -> int:
    """How long the server may drain: for its longest reply, in whole minutes, or longer if the command says so."""
    flag = command.spec.drain_flag
    own_s = whole_number(command.flags, flag, 0) if flag else 0
    return max(own_s, SHORTEST_DRAIN_S, 60 * math.ceil(longest_reply_s / 60))


def with_drain(command: Command, seconds: int) -> Command:
    if (flag := command.spec.drain_flag) and whole_number(command.flags, flag, 0) < seconds:
        command = command.with_flag(flag, seconds)
    if command.docker and not command.docker.values("stop-timeout"):
        command = replace(command, docker=command.docker.with_option("stop-timeout", str(seconds + EXIT_S)))
    return command
