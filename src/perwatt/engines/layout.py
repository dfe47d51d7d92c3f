"""One command for each replica that the settings ask for."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.engines.spec import gpus_each
from perwatt.knobs.families import LAYOUT, REPLICAS
from perwatt.records.errors import Crashed
from perwatt.records.gpu import Gpu
from perwatt.records.settings import UNSET, Settings

USUAL_MEMORY_SHARE = 0.9  # of a GPU, where the command names none


def replica_commands(
    command: Command, settings: Settings, gpus: Sequence[Gpu], *, by_index: bool = False
) -> list[Command]:
    """GPUs are assigned round-robin. Replicas that share a GPU divide its memory."""
    command, spec = command.with_settings(settings), command.spec
    count = LAYOUT.part(settings).get(REPLICAS, 1)
    if count == 1 or not gpus:
        return [command for _ in range(count)]
    width = gpus_each(command.flags) if spec.tensor_parallel_flag else max(1, len(gpus) // count)
    if width > len(gpus):
        raise Crashed(f"A replica needs {width} GPUs, and there are {len(gpus)}.")
    places = [[gpus[(i * width + j) % len(gpus)] for j in range(width)] for i in range(count)]
    tenants = Counter(gpu.uuid for place in places for gpu in place)
    commands, earlier = [], Counter[str]()
    for place in places:
        fullest = max((gpu.uuid for gpu in place), key=lambda uuid: (tenants[uuid], earlier[uuid]))
        commands.append(
            _with_memory_share(on_gpus(command, place, by_index=by_index), tenants[fullest], earlier[fullest])
        )
        earlier.update(gpu.uuid for gpu in place)
    return commands


def on_gpus(command: Command, gpus: Sequence[Gpu], *, by_index: bool = False) -> Command:
    """A container gets its GPUs by UUID, unless `by_index` is set. A process always gets indexes."""
    if "device-ids" in command.flags:  # They would count within the GPUs that are chosen here.
        command = command.with_flag("device-ids", UNSET)
    if docker := command.docker:
        ids = [str(gpu.index) if by_index else gpu.uuid for gpu in gpus]
        command = replace(command, docker=docker.with_devices(ids)).with_env("NVIDIA_VISIBLE_DEVICES", UNSET)
        if not docker.is_privileged:  # A privileged container sees every GPU, as a process does.
            return command.with_env("CUDA_VISIBLE_DEVICES", UNSET)
    # Older vLLM takes only indexes here, and CUDA numbers GPUs as NVML does only in PCI order.
    indexes = ",".join(gpu.uuid if gpu.index is None else str(gpu.index) for gpu in gpus)
    return command.with_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID").with_env("CUDA_VISIBLE_DEVICES", indexes)


def _with_memory_share(command: Command, tenants: int, earlier: int) -> Command:
    """Divide the memory share among `tenants` replicas, of which `earlier` start before this one."""
    if tenants > 1 and (flag := command.spec.memory_share_flag):
        with suppress(ValueError, ArithmeticError):  # The engine will report a share that is not a number.
            share = float(command.flags.get(flag, USUAL_MEMORY_SHARE)) / tenants
            free = 1 - earlier * share if command.spec.share_of_free_memory else 1
            return command.with_flag(flag, int(share / free * 1000 + 1e-6) / 1000)
    return command
