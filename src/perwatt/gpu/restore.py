"""Putting GPUs back as a killed perwatt found them."""

import os
import re
from contextlib import AbstractContextManager, suppress

from msgspec import Struct

from perwatt.gpu.nvml import READ_BACK_MW, Device, Refused, devices
from perwatt.host import undo
from perwatt.host.signals import uninterrupted
from perwatt.records.errors import InputError
from perwatt.records.gpu import Gpu

KIND = "gpu"


class GpuChange(Struct, frozen=True, kw_only=True):
    """What may differ on a GPU from how it was found."""

    uuid: str
    found_limit_mw: int | None = None
    our_limits_mw: tuple[int, ...] = ()  # a kill may fall on either side of a change
    clock_locked: bool = False


class Restored(Struct, frozen=True):
    """A sentence for each GPU."""

    done: list[str] = []
    failed: list[str] = []


def gpu_lock(gpu: Gpu) -> AbstractContextManager[None]:
    return undo.lock(
        re.sub(r"[^\w-]", "_", gpu.uuid),
        f"Another perwatt controls {gpu.label}. Wait for it to end, or choose other GPUs with --gpus.",
    )


def restore_gpus() -> Restored:
    """Undo what killed perwatts left on any GPU. A record stays until its GPU is back."""
    result = Restored()
    left = {orphan.change.uuid for orphan in _orphans()}
    present = {device.info.uuid: device for device in devices()} if left else {}
    for uuid in sorted(left):
        if uuid not in present:
            result.failed.append(f"A killed perwatt changed {uuid}, which can't be reached from here.")
            continue
        # A perwatt that holds the lock restores the GPU itself before it changes anything.
        with suppress(InputError), gpu_lock(present[uuid].info):
            found = restore_gpu(present[uuid])
            result.done.extend(found.done)
            result.failed.extend(found.failed)
    return result


def restore_gpu(device: Device) -> Restored:
    """For the holder of the GPU's lock. The newest record goes first, so that the oldest has the last word."""
    result = Restored()
    for orphan in reversed([orphan for orphan in _orphans() if orphan.change.uuid == device.info.uuid]):
        try:
            with uninterrupted():
                said = _undo(device, orphan.change)
                orphan.forget()
        except Refused as error:
            result.failed.append(cannot_restore(device.info, error))
            break
        result.done.append(f"{device.info.label}: {said}.")
    return result


def cannot_restore(gpu: Gpu, error: Exception) -> str:
    return f"Can't put {gpu.label} back as it was found: {error}. Run `sudo perwatt restore`."


def _undo(device: Device, change: GpuChange) -> str:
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


def _orphans() -> list[undo.Orphan[GpuChange]]:
    believed = []
    for orphan in undo.orphans(KIND, GpuChange):
        if not orphan.this_boot:
            orphan.forget()  # limits and locks end at a reboot
        elif orphan.uid in (0, os.geteuid()):  # any user can write a record, and must not set GPUs through root
            believed.append(orphan)
    return believed
