"""Putting cards back as a killed perwatt found them."""

import os
import re
from contextlib import AbstractContextManager, suppress

from msgspec import Struct

from perwatt.gpu.nvml import READ_BACK_MW, Device, Refused, devices
from perwatt.records.errors import InputError
from perwatt.records.gpu import Card
from perwatt.host import undo
from perwatt.host.signals import uninterrupted

KIND = "gpu"


class CardChange(Struct, frozen=True, kw_only=True):
    """What may differ on a card from how it was found."""

    uuid: str
    found_limit_mw: int | None = None
    our_limits_mw: tuple[int, ...] = ()  # a kill may fall on either side of a change
    clock_locked: bool = False


class Restored(Struct, frozen=True):
    """A sentence for each card."""

    done: list[str] = []
    failed: list[str] = []


def card_lock(card: Card) -> AbstractContextManager[None]:
    return undo.lock(
        re.sub(r"[^\w-]", "_", card.uuid),
        f"Another perwatt controls {card.label}. Wait for it to end, or choose other cards with --gpus.",
    )


def restore_cards() -> Restored:
    """Undo what killed perwatts left on any card. A record stays until its card is back."""
    result = Restored()
    left = {orphan.change.uuid for orphan in _orphans()}
    present = {device.card.uuid: device for device in devices()} if left else {}
    for uuid in sorted(left):
        if uuid not in present:
            result.failed.append(f"A killed perwatt changed {uuid}, which can't be reached from here.")
            continue
        # A perwatt that holds the lock restores the card itself before it changes anything.
        with suppress(InputError), card_lock(present[uuid].card):
            found = restore_card(present[uuid])
            result.done.extend(found.done)
            result.failed.extend(found.failed)
    return result


def restore_card(device: Device) -> Restored:
    """For the holder of the card's lock. The newest record goes first, so that the oldest has the last word."""
    result = Restored()
    for orphan in reversed([orphan for orphan in _orphans() if orphan.change.uuid == device.card.uuid]):
        try:
            with uninterrupted():
                said = _undo(device, orphan.change)
                orphan.forget()
        except Refused as error:
            result.failed.append(cannot_restore(device.card, error))
            break
        result.done.append(f"{device.card.label}: {said}.")
    return result


def cannot_restore(card: Card, error: Exception) -> str:
    return f"Can't put {card.label} back as it was found: {error}. Run `sudo perwatt restore`."


def _undo(device: Device, change: CardChange) -> str:
    said = []
    if change.clock_locked:
        device.unlock_clock()
        said.append("unlocked the clock")
    if change.found_limit_mw:
        now_mw, found_w = device.power_limit_mw(), change.found_limit_mw / 1000
        ours = (change.found_limit_mw, *change.our_limits_mw)
        if now_mw is None or any(abs(now_mw - limit) < READ_BACK_MW for limit in ours):
            device.set_power_limit(change.found_limit_mw)
            said.append(f"put the power limit back to {found_w:g} W")
        else:
            said.append(f"left the power limit at {now_mw / 1000:g} W, which was set since (it was {found_w:g} W)")
    return " and ".join(said) or "nothing had been changed"


def _orphans() -> list[undo.Orphan[CardChange]]:
    believed = []
    for orphan in undo.orphans(KIND, CardChange):
        if not orphan.this_boot:
            orphan.forget()  # limits and locks end at a reboot
        elif orphan.uid in (0, os.geteuid()):  # any user can write a record, and must not set cards through root
            believed.append(orphan)
    return believed
