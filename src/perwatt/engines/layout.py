"""One command for each replica that the settings ask for."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from math import prod

from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.engines.spec import SPREADING_FLAGS
from perwatt.knobs.families import LAYOUT, REPLICAS
from perwatt.records.errors import Crashed
from perwatt.records.gpu import Card
from perwatt.records.settings import UNSET, Settings

USUAL_MEMORY_SHARE = 0.9  # of a card, where the command names none


def replica_commands(command: Command, settings: Settings, cards: Sequence[Card]) -> list[Command]:
    """Replicas take the cards in turn, and those that meet on a card divide its memory."""
    command, spec = command.with_settings(settings), command.spec
    count = LAYOUT.part(settings).get(REPLICAS, 1)
    if count == 1 or not cards:
        return [command for _ in range(count)]
    width = cards_each(command) if spec.tensor_parallel_flag else max(1, len(cards) // count)
    if width > len(cards):
        raise Crashed(f"A replica needs {width} cards, and there are {len(cards)}.")
    places = [[cards[(i * width + j) % len(cards)] for j in range(width)] for i in range(count)]
    tenants = Counter(card.uuid for place in places for card in place)
    return [_sharing(on_cards(command, place), max(tenants[card.uuid] for card in place)) for place in places]


def cards_each(command: Command) -> int:
    sizes = (str(command.flags.get(name or "")) for name in (command.spec.tensor_parallel_flag, *SPREADING_FLAGS))
    return prod(int(size) for size in sizes if size.isdecimal())


def on_cards(command: Command, cards: Sequence[Card]) -> Command:
    if command.docker:
        # The quotes belong to the value: Docker reads it as CSV.
        devices = f'"device={",".join(card.uuid for card in cards)}"'
        command = replace(command, docker=command.docker.without("gpus").with_option("gpus", devices))
        return command.with_env("CUDA_VISIBLE_DEVICES", UNSET).with_env("NVIDIA_VISIBLE_DEVICES", UNSET)
    # Older vLLM takes only indexes here, and CUDA numbers cards as NVML does only in PCI order.
    indexes = ",".join(card.uuid if card.index is None else str(card.index) for card in cards)
    return command.with_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID").with_env("CUDA_VISIBLE_DEVICES", indexes)


def _sharing(command: Command, tenants: int) -> Command:
    if tenants > 1 and (flag := command.spec.memory_share_flag):
        with suppress(ValueError):  # The engine will refuse it, with its own words.
            whole = float(command.flags.get(flag, USUAL_MEMORY_SHARE))
            return command.with_flag(flag, int(whole / tenants * 1000 + 1e-6) / 1000)
    return command
