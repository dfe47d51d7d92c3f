"""Which cards a list of indexes and UUIDs names, as `--gpus`, Docker and CUDA each read one."""

from collections.abc import Mapping, Sequence

from perwatt.records.errors import InputError
from perwatt.records.gpu import Card

VISIBLE = "CUDA_VISIBLE_DEVICES"
_ORDER, _BY_BUS = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


def named(names: Sequence[str], local: Sequence[Card], remote: Sequence[Card] = ()) -> list[Card]:
    """The cards of `--gpus`. An index is nvidia-smi's, and counts on other hosts only where there is no local card."""
    chosen: list[Card] = []
    for name in names:
        if name.lower() == "all":
            found = [*local, *remote]
        elif name.isdecimal():
            found = [card for card in local or remote if str(card.index) == name]
        else:
            found = _by_uuid(name, [*local, *remote])
        if not found:
            known = ", ".join(f"{card.index} ({card.name}, {card.uuid})" for card in [*local, *remote])
            way_out = f"Choose from: {known}." if known else "NVML finds no NVIDIA card on this machine."
            raise InputError(f'--gpus: "{name}" does not name a card. {way_out}')
        chosen += [card for card in found if card not in chosen]
    return chosen


def in_container(devices: Sequence[str], cards: Sequence[Card]) -> list[Card]:
    """The cards that Docker passes in, in the order that they have inside."""
    by_uuid = [card for name in devices for card in _by_uuid(name, cards)]
    return [card for card in cards if "all" in devices or str(card.index) in devices or card in by_uuid]


def visible(value: str, cards: Sequence[Card]) -> list[Card]:
    """The cards of CUDA_VISIBLE_DEVICES, which NVML itself ignores. Like CUDA, stop at the first bad entry."""
    by_position = {str(position): [card] for position, card in enumerate(cards)}
    chosen: list[Card] = []
    for entry in value.split(","):
        name = entry.strip(" \"'")
        found = by_position.get(name) or _by_uuid(name, cards)
        if not found or found[0] in chosen:
            break
        chosen += found
    return chosen


def order_is_unsure(env: Mapping[str, str], cards: Sequence[Card]) -> bool:
    """CUDA numbers the fastest card first and NVML goes by bus, so on mixed cards an index may mean either."""
    mixed = len({(card.memory_bytes, card.max_sm_clock_mhz) for card in cards}) > 1
    return mixed and env.get(_ORDER) != _BY_BUS and any(e.strip().isdecimal() for e in env.get(VISIBLE, "").split(","))


def visible_env(cards: Sequence[Card]) -> dict[str, str]:
    """The variables that show an engine just these local cards. By index: older vLLM fails on a UUID there."""
    return {_ORDER: _BY_BUS, VISIBLE: ",".join(str(card.index) for card in cards)}


def _by_uuid(name: str, cards: Sequence[Card]) -> list[Card]:
    """As in CUDA, the start of a UUID will do where only one card has it."""
    start = name.lower().removeprefix("gpu-")
    if name.isdecimal() or not start:
        return []
    exact = [card for card in cards if card.uuid.lower().removeprefix("gpu-") == start]
    found = exact or [card for card in cards if card.uuid.lower().removeprefix("gpu-").startswith(start)]
    return found if len(found) == 1 else []
