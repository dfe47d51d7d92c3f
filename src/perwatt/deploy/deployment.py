"""What runs under given settings. Trials and recipes both start from it, so what is measured is what is deployed."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from perwatt.engines.address import LOOPBACK, public_address
from perwatt.engines.command import Command, command_of, parse_command
from perwatt.engines.defaults import replica_count
from perwatt.engines.drain import drain_s, with_drain
from perwatt.engines.known import SIMULATED_ENGINE
from perwatt.engines.layout import replica_commands
from perwatt.engines.pacing import CONTAINER_FOLDER, RECIPE_FOLDER, is_paced, with_pace
from perwatt.knobs.families import CLOCK, ENGINE, GPU, PACE, POWER_LIMIT, REPLICAS, by_class, restart_part
from perwatt.knobs.pace import paces_unstreamed, server_pace_s
from perwatt.knobs.requests import contract
from perwatt.pace import file
from perwatt.records.gpu import Gpu
from perwatt.records.load import RequestClass
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import UNSET, Settings
from perwatt.records.study import EngineKind, Target
from perwatt.router.config import router_settings

INSTALLED = CONTAINER_FOLDER  # A unit can't run from a result folder, which people delete.


class Deployment(Struct, frozen=True, kw_only=True):
    engine: EngineKind | None
    replicas: list[Command]  # each with its environment and its GPUs; none for a server that was running
    changes: Settings  # those that are in the commands
    host: str  # where clients reach it
    port: int | None  # None where the command names none
    router: Settings | None  # its knobs; None where there is no router
    gpus: list[Gpu]  # as they were found
    power_limit_w: float | None
    clock_mhz: float | None
    fields: dict[str, dict[str, Any]]  # what each class of client must send
    streams: dict[str, int]  # how many requests a class must keep in flight
    simulated: bool
    pace_s: float | None  # the server's own pace; None where the settings need no pacing file
    drain_s: int | None  # how long the engine may take to finish its replies; None leaves that as it is
    files: dict[str, str]  # by name: what the commands expect to find in their folder
    new_count: int | None = None  # of a deployment file's replicas, where the study ran them all and chose another


def deployment_of(
    target: Target,
    facts: RigFacts,
    settings: Settings,
    folder: str = RECIPE_FOLDER,
    classes: Iterable[RequestClass] = (),
    longest_reply_s: float = 0.0,
) -> Deployment:
    """`folder` is where its `files` will be. A trial's server is stopped only when idle, so it gets no drain."""
    command = baseline_command(target, facts)
    pace_s = server_pace_s(settings) if command else None
    command, files = _with_own_files(command, target, folder) if command else (None, {})
    # Where only classes have a pace, a server that is paced already keeps its own.
    if command and pace_s is not None and (PACE.part(settings) or not is_paced(command)):
        if folder in (RECIPE_FOLDER, INSTALLED) and not command.docker and "PYTHONPATH" not in command.env:
            command = command.with_env("PYTHONPATH", UNSET)  # That of this shell is no part of a recipe.
        command, files = (
            with_pace(command, pace_s, folder, unstreamed=paces_unstreamed(settings)),
            files | file.plugin_files(),
        )
    drain = None
    if command and pace_s is not None and folder in (RECIPE_FOLDER, INSTALLED):
        drain = drain_s(command, longest_reply_s)
        command = with_drain(command, drain)
    # GPUs that only a dcgm-exporter shows come after this host's own.
    own_gpus = [gpu for gpu in facts.gpus if facts.simulated or gpu.host == facts.gpus[0].host]
    host, port = public_address(command) if command else (LOOPBACK, None)
    # Simulated GPUs have no real UUIDs, so a recipe names them by index.
    layout = {**settings, REPLICAS: replica_count(settings, facts)}
    replicas = replica_commands(command, layout, own_gpus, by_index=facts.simulated) if command else []
    router, gpu = router_settings(settings, classes), GPU.part(settings)
    return Deployment(
        engine=facts.engine,
        replicas=replicas,
        changes=restart_part(settings),
        host=host,
        port=port,
        router=router if router or len(replicas) > 1 else None,
        gpus=facts.gpus,
        power_limit_w=gpu.get(POWER_LIMIT),
        clock_mhz=gpu.get(CLOCK),
        fields=contract(settings, facts),
        streams=by_class(settings, "concurrency"),
        simulated=facts.simulated,
        pace_s=pace_s,
        drain_s=drain,
        files=files,
    )


def _with_own_files(command: Command, target: Target, folder: str) -> tuple[Command, dict[str, str]]:
    """A manifest's ConfigMaps are mounted from the folder."""
    if not target.files:
        return command, {}
    mounted = f"{RECIPE_FOLDER}/"
    line = [folder + word.removeprefix(RECIPE_FOLDER) if word.startswith(mounted) else word for word in command.line]
    return parse_command(line, command.spec.kind), dict(target.files)


def baseline_command(target: Target, facts: RigFacts) -> Command | None:
    if target.url:
        return None
    if command := command_of(replace(target, command=facts.command or target.command)):
        return command
    simulated = parse_command((*SIMULATED_ENGINE.image_command, target.model or "MODEL"))
    return simulated.with_settings({ENGINE.knob(flag): value for flag, value in facts.flags.items()})
