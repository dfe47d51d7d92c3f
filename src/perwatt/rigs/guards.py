"""Refusals that keep perwatt safe beside production: people paste the command of a server that is still running."""

import os
import re
import shutil
import time
from pathlib import PurePath

from perwatt.client.metrics import scrape
from perwatt.client.server import Server
from perwatt.engines.address import port_in_use, public_address
from perwatt.engines.command import Command
from perwatt.engines.version import engine_version
from perwatt.records.errors import InputError

WATCH_S = 1.0  # long enough to see the tokens of requests too brief to be caught in flight
# They would start the engine where our signals and our clean-up can't reach it.
_OUT_OF_REACH = "sudo|su|ssh|systemctl|systemd-run|kubectl|srun|sbatch|tmux|screen|setsid"


def check_startable(command: Command) -> None:
    program = command.words[0]
    if not command.docker and re.fullmatch(_OUT_OF_REACH, name := PurePath(program).name):
        way_out = "Put sudo before perwatt instead" if name == "sudo" else "Give the engine's own command"
        raise InputError(f"perwatt could not end an engine that {name} starts. {way_out}, or use --url.")
    if not shutil.which(program, path=command.env.get("PATH")):
        hint = " sudo resets PATH." if "SUDO_UID" in os.environ else ""
        raise InputError(f"Can't find the program {program}.{hint} Give its full path, or activate its environment.")
    if command.docker and any(network.startswith("container:") for network in command.docker.values("network")):
        raise InputError("A trial can't be kept on loopback in another container's network. Remove --network.")


def baseline_warning(command: Command) -> str | None:
    """Why the baseline might differ from the user's own server. Raises InputError where it certainly would."""
    if (check := command.spec.baseline_warning) is None:
        return None
    return check(command, engine_version(command))


def check_port_free(command: Command) -> None:
    if (port := public_address(command)[1]) and port_in_use(port):
        raise InputError(
            f"The command's port {port} already answers, so its server may still be running. Stop that first, or "
            f"measure it as it is with --url http://127.0.0.1:{port}."
        )


def other_traffic(server: Server) -> str | None:
    """Describes others' traffic on the server. It is empty if there is none, and None if there are no metrics."""
    if not (before := scrape(server.url, server.api_key)):
        return None
    if not (busy := sum((sample.running or 0) + (sample.waiting or 0) for sample in before.values())):
        time.sleep(WATCH_S)
        after = scrape(server.url, server.api_key)
        busy = sum((sample.running or 0) + (sample.waiting or 0) for sample in after.values())
        made = sum((after[r].output_tokens or 0) - (before[r].output_tokens or 0) for r in after.keys() & before.keys())
        if made > 0 and not busy:
            return f"The server made {made:,.0f} tokens for others in the second before our load"
    return f"The server had {busy:,.0f} of others' requests in flight before our load" if busy else ""
