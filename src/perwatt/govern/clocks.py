"""The clocks of each replica's GPUs, held for as long as the governor runs."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from perwatt.govern.guard import Guard
from perwatt.govern.policy import Clocks
from perwatt.gpu.control import Control
from perwatt.gpu.metered import MeteredGpus
from perwatt.gpu.nvml import Device
from perwatt.host.secrets import redact
from perwatt.host.signals import uninterrupted
from perwatt.knobs.families import CLOCK
from perwatt.records.errors import InputError


class GpuClocks:
    def __init__(self, urls: Sequence[str | None], gpus: Sequence[Sequence[str]], say: Callable[[str], None]) -> None:
        """`gpus` has what --gpus names for each server. A URL is None where it does not show that the host is ours."""
        owned = [_devices_of(url, names, several=len(urls) > 1) for url, names in zip(urls, gpus, strict=True)]
        self._devices = {device.info.uuid: device for devices in owned for device in devices}
        self._uuids = [[device.info.uuid for device in devices] for devices in owned]
        self.ranges = [_range_of(devices) for devices in owned]
        self._in_force: dict[str, int] = {}
        self._controls: dict[str, Control] = {}
        with ExitStack() as stack:
            self._guard = Guard()
            stack.callback(self._guard.close)
            stack.callback(lambda: self._guard.beat(uuid for uuid in self._controls if self._is_locked(uuid)))
            for uuid, device in self._devices.items():
                self._controls[uuid] = control = Control(device, say)
                stack.callback(control.close)
            self._guard.beat(self._controls)  # Some GPUs show a right to set them only by taking a clock.
            for control in self._controls.values():
                control.prove(CLOCK)
            self._stack = stack.pop_all()

    def put(self, clocks_mhz: Sequence[int | None]) -> None:
        """A clock for each replica. A GPU that several share gets the highest."""
        asked: dict[str, list[int | None]] = {uuid: [] for uuid in self._devices}
        for uuids, clock_mhz in zip(self._uuids, clocks_mhz, strict=True):
            for uuid in uuids:
                asked[uuid].append(clock_mhz)
        wanted = {uuid: max(filter(None, each)) for uuid, each in asked.items() if None not in each}
        if self._guard.beat(wanted.keys() | self._in_force.keys()):
            wanted = {}  # This round's readings may be old as well.
        for uuid, control in self._controls.items():
            if wanted.get(uuid) != self._in_force.get(uuid):
                control.apply(None, wanted.get(uuid))
        self._in_force = wanted

    def has_work(self, replica: int) -> bool:
        return any(self._devices[uuid].utilization_pct() for uuid in self._uuids[replica])

    def close(self) -> None:
        with uninterrupted():
            self._stack.close()

    def _is_locked(self, uuid: str) -> bool:
        return self._devices[uuid].info.locked_clock_mhz is not None


def _devices_of(url: str | None, names: Sequence[str], *, several: bool) -> list[Device]:
    metered = MeteredGpus(names, [], os.environ, url=url)
    server = redact(url or "the server")
    if not metered.local:
        raise InputError(f"--gpu-control: no GPU of this machine belongs to {server}. Run perwatt on its host.")
    if metered.guessed and len(metered.local) > 1:
        raise InputError(
            f"--gpu-control: {server} was not seen on any GPU, and another server's must not be slowed."
            " Name its GPUs with --gpus, once for each --url."
        )
    holding = [device for device in metered.holding(metered.pids) if device in metered.local]
    return holding if several and holding else metered.local


def _range_of(devices: Sequence[Device]) -> Clocks:
    if not (top_mhz := min(device.info.max_sm_clock_mhz or 0 for device in devices)):
        raise InputError(f"--gpu-control: {devices[0].info.label} does not say what clocks it has.")
    # A GB10 lists no clocks.
    return Clocks(max(device.info.min_sm_clock_mhz or top_mhz // 4 for device in devices), top_mhz)
