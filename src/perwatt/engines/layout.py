"""One command for each replica that the settings ask for."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.engines.spec import cards_each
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
    width = cards_each(command.flags) if spec.tensor_parallel_flag else max(1, len(cards) // count)
    if width > len(cards):
        raise Crashed(f"A replica needs {width} cards, and there are {len(cards)}.")
    places = [[cards[(i * width + j) % len(cards)] for j in range(width)] for i in range(count)]
    tenants = Counter(card.uuid for place in places for card in place)
    commands, earlier = [], Counter[str]()
    for place in places:
        fullest = max((card.uuid for card in place), key=lambda uuid: (tenants[uuid], earlier[uuid]))
        commands.append(_sharing(on_cards(command, place), tenants[fullest], earlier[fullest]))
        earlier.update(card.uuid for card in place)
    return commands


def on_cards(command: Command, cards: Sequence[Card]) -> Command:
    if command.docker:
        # The quotes belong to the value: Docker reads it as CSV.
        devices = f'"device={",".join(card.uuid for card in cards)}"'
        command = replace(command, docker=command.docker.without("gpus").with_option("gpus", devices))
        return command.with_env("CUDA_VISIBLE_DEVICES", UNSET).with_env("NVIDIA_VISIBLE_DEVICES", UNSET)
    # Older vLLM takes only indexes here, and CUDA numbers cards as NVML does only in PCI order.
    indexes = ",".join(card.uuid if card.index is None else str(card.index) for card in cards)
    return command.with_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID").with_env("CUDA_VISIBLE_DEVICES", indexes)


def _sharing(command: Command, tenants: int, earlier: int) -> Command:
    """`earlier` of the card's tenants start before this one."""
    if tenants > 1 and (flag := command.spec.memory_share_flag):
        with suppress(ValueError, ArithmeticError):  # The engine will refuse it, with its own words.
            share = float(command.flags.get(flag, USUAL_MEMORY_SHARE)) / tenants
            free = 1 - earlier * share if command.spec.share_of_free_memory else 1
            return command.with_flag(flag, int(share / free * 1000 + 1e-6) / 1000)
    return command
