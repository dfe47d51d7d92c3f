"""Setting one GPU: under a machine-wide lock, and with the way back on disk before each change."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from perwatt.gpu.nvml import Device, Refused
from perwatt.gpu.restore import KIND, GpuChange, cannot_restore, gpu_lock, restore_gpu
from perwatt.host import undo
from perwatt.host.signals import uninterrupted
from perwatt.knobs.families import CLOCK, POWER_LIMIT
from perwatt.records.errors import Crashed, InputError


class Control:
    """The hold on one GPU, from here until `close`."""

    def __init__(self, device: Device, say: Callable[[str], None]) -> None:
        self._device, self._say = device, say
        self._record: Path | None = None
        self._limit_mw: int | None = None  # None while it is as found
        self._clock_mhz: int | None = None
        with ExitStack() as stack:
            stack.enter_context(gpu_lock(device.info))
            # Otherwise a killed run's limit would be taken for the owner's, and restored for ever after.
            left = restore_gpu(device)
            for line in left.done:
                say(line)
            if left.failed:
                raise InputError(left.failed[0])
            self._lock = stack.pop_all()
        self._found_mw = device.power_limit_mw()
        self._show()

    def prove(self, knob: str) -> None:
        """Raise InputError unless we may set this knob. NVML tells only by refusing a setter."""
        try:
            if self._found_mw:
                self._device.set_power_limit(self._limit_mw or self._found_mw)
                return
        except Refused as error:
            if knob == POWER_LIMIT or error.no_permission:
                raise InputError(self._refusal(knob, error)) from None
        # A GB10 has no limit to set to itself, so the clock is tried for real.
        try:
            self.apply(None, self._device.info.max_sm_clock_mhz)
            self.apply(None, None)
        except Crashed as error:
            raise InputError(str(error)) from None

    def apply(self, limit_w: float | None, clock_mhz: int | None) -> None:
        """Put these in force. None is as found. Raises Crashed where the GPU does not take a value."""
        limit_mw = None if limit_w is None else round(limit_w * 1000)
        with uninterrupted():
            for knob, step, value in ((POWER_LIMIT, self._set_limit, limit_mw), (CLOCK, self._set_clock, clock_mhz)):
                try:
                    step(value)
                except Refused as error:
                    raise (InputError if error.no_permission else Crashed)(self._refusal(knob, error)) from None

    def close(self) -> None:
        """Put the GPU back. Where that fails, the record stays for `perwatt restore`."""
        failures = []
        with uninterrupted(), self._lock:
            for step in (self._set_limit, self._set_clock):
                try:
                    step(None)
                except Refused as error:
                    failures.append(error)
        if failures:
            with suppress(OSError):  # after a hang-up there is no terminal, and other GPUs still wait their turn
                self._say(cannot_restore(self._device.info, failures[0]))

    def _set_limit(self, limit_mw: int | None) -> None:
        before = self._limit_mw
        if limit_mw == before or self._found_mw is None:
            return
        if limit_mw:  # going back needs no new record, so a full disk can't prevent it
            self._write((before, limit_mw), self._clock_mhz)
        try:
            self._device.set_power_limit(limit_mw or self._found_mw)
        finally:
            now_mw = self._device.power_limit_mw()  # after a failure too, the GPU knows best where it stands
            self._limit_mw = None if now_mw == self._found_mw else now_mw or limit_mw or before
            self._show()

    def _set_clock(self, clock_mhz: int | None) -> None:
        if clock_mhz == self._clock_mhz:
            return
        try:
            if clock_mhz is None:
                self._device.unlock_clock()
            else:
                self._write((self._limit_mw,), clock_mhz)
                self._device.lock_clock(clock_mhz)
            self._clock_mhz = clock_mhz
        finally:
            self._show()

    def _show(self) -> None:
        """Bring the record, and the GPU that samples are filed under, in line with what is in force."""
        limit_mw = self._limit_mw or self._found_mw
        self._device.info = replace(
            self._device.info, power_limit_w=limit_mw / 1000 if limit_mw else None, locked_clock_mhz=self._clock_mhz
        )
        if self._record and not (self._limit_mw or self._clock_mhz):
            self._record.unlink(missing_ok=True)
            self._record = None

    def _write(self, limits_mw: tuple[int | None, ...], clock_mhz: int | None) -> None:
        ours = tuple(filter(None, limits_mw))
        change = GpuChange(
            uuid=self._device.info.uuid,
            found_limit_mw=self._found_mw if ours else None,
            our_limits_mw=ours,
            clock_locked=clock_mhz is not None,
        )
        self._record = undo.record(KIND, change, self._record)

    def _refusal(self, knob: str, error: Refused) -> str:
        label = self._device.info.label
        if error.no_permission:
            return (
                f"{knob}: no permission to set {label}. Run perwatt with sudo (the engine and the results stay yours);"
                " a container also needs --cap-add SYS_ADMIN."
            )
        return f"{knob}: can't set {label}: {error}."
