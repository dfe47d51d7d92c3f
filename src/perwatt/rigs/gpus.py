"""All that a local rig asks about GPUs: which are charged, whether they may be used, their knobs and their meter."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from perwatt.gpu import knobs
from perwatt.gpu.control import Control
from perwatt.gpu.metered import MeteredGpus
from perwatt.gpu.nvml import Device
from perwatt.gpu.sampler import Meter, sampling
from perwatt.gpu.tenants import busy_gpus, other_engines
from perwatt.host.files import read_json, write_json
from perwatt.host.signals import uninterrupted
from perwatt.knobs.families import CLOCK, GPU, POWER_LIMIT, moves_the_engine
from perwatt.records.errors import Crashed, InputError
from perwatt.records.gpu import Gpu
from perwatt.records.settings import DEFAULT, Settings
from perwatt.records.study import Study
from perwatt.rigs.gpu_waits import idle_power_w, levelled_off
from perwatt.rigs.protocol import Say


class Gpus:
    """Call `check` and `claim` first; `engine_started` and then `apply`; `prepare` and then `sampling`; `close`."""

    def __init__(
        self,
        study: Study,
        folder: Path | None = None,
        *,
        env: Mapping[str, str] | None = None,
        devices: Sequence[str] | None = None,
        say: Say,
    ) -> None:
        """`env` is the engine's environment. `devices` is None, or the GPUs that Docker gives its container."""
        self._study, self._say = study, say
        self._file = folder / "cards.json" if folder else None
        self._metered = MeteredGpus(
            study.gpus,
            study.dcgm,
            os.environ if env is None else env,
            url=study.engine.url,
            starts_engine=bool(study.engine.command),
            container=devices,
        )
        self._as_found = {device.info.uuid: device.info for device in self._metered.present}
        self._fixed = self._metered.named or not study.engine.command
        self._asked = set(filter(GPU.owns, study.knobs))
        self._proven: set[str] = set()
        self._controls: dict[Device, Control] = {}
        self._in_use: str | None = None  # why the GPUs are not ours alone
        self._claimed = self._tuning = False
        self._before: set[int] = set()
        self._in_force: dict[str, Any] = {}
        self._idle_w: dict[str, float | None] | None = None
        if not self._fixed and self._file and self._file.exists():
            self._resume(self._file)
        readings = [source.read(0.0) for source in self._metered.sources]
        self._sample_of = {uuid: sample for reading in readings for uuid, sample in reading.items()}

    @property
    def local(self) -> list[Gpu]:
        """This host's, as they were found. Until the first start, all that the engine may use."""
        return [self._as_found[device.info.uuid] for device in self._metered.local]

    @property
    def gpus(self) -> list[Gpu]:
        return [*self.local, *(gpu for exporter in self._metered.exporters for gpu in exporter.gpus)]

    @property
    def engine_env(self) -> dict[str, str]:
        """To add to the engine's environment."""
        return self._metered.engine_env

    @property
    def measures_energy(self) -> bool:
        samples = [self._sample_of.get(gpu.uuid) for gpu in self.gpus]
        return bool(samples) and all(sample and (sample.energy_j or sample.power_w) for sample in samples)

    @property
    def permitted(self) -> tuple[str, ...]:
        return knobs.supported(self.local) if self._asked or self._study.gpu_control else ()

    @property
    def notes(self) -> list[str]:
        notes = list(self._metered.notes)
        if self._fixed and self._metered.guessed:
            notes.append(
                f"The engine was not seen on any GPU, so all of this machine's ({len(self.local)}) are charged."
                " Name its own with --gpus."
            )
        if self._in_use:
            notes.append(f"{self._in_use}, so the joules may include work that is not ours.")
        if knobs.supported(self.local) and not self.permitted:
            notes.append(
                "Power caps and clock locks are left alone. To let `tune` try them, add --gpu-control (as root)."
            )
        if self._study.gpu_control and not self.permitted:
            notes.append("--gpu-control does nothing: the engine has no GPU on this machine that can be set.")
        if self.permitted and len(self.gpus) > len(self.local):
            notes.append("GPU knobs reach this machine's GPUs only. Those of other hosts are metered as they are.")
        return notes

    def check(self, knob: str, values: Sequence[Any]) -> None:
        """Raise InputError for a `gpu.*` knob, or a value of it, that the GPUs don't take."""
        for value in [DEFAULT, *values]:
            knobs.check_value(knob, value, self.local)
        if not self.local:
            raise InputError(
                f"{knob}: the engine has no NVIDIA GPU on this machine. {' '.join(self._metered.notes)}".strip()
            )
        self._asked.add(knob)
        if self._claimed:
            self._take_control({knob})

    def claim(self, *, tuning: bool) -> None:
        """Refuse GPUs that others are using, and prove that the knobs can be set. Call it before any load of ours."""
        if self._claimed:
            return
        metered = self._metered
        if self._study.engine.command:
            for device in dict.fromkeys([*metered.reach, *metered.local]):
                if others := other_engines(device):
                    raise InputError(
                        f"{device.info.label} already carries another engine: {', '.join(others)}. Stop it, measure it"
                        " with --url, or give this command other GPUs (CUDA_VISIBLE_DEVICES, or docker's --gpus)."
                    )
        self._in_use = metered.sharing()
        for gpu, percent in busy_gpus(metered.sources)[:1]:
            self._in_use = f"{gpu.label} was {percent:.0f}% busy before our load"
        if tuning:
            self._refuse_if_in_use()
        self._before = metered.pids_on_gpus()
        self._claimed, self._tuning = True, tuning
        self._take_control(self._asked | set(self.permitted if tuning and self._study.gpu_control else ()))

    def engine_started(self, pids: Collection[int]) -> None:
        """The first start settles which GPUs the whole study is charged. A later one must keep within them."""
        metered, self._idle_w = self._metered, None
        used = metered.find_engine(pids, self._before)
        if not self._fixed:
            if self._tuning and any(map(moves_the_engine, self._study.knobs)):
                metered.local = list(dict.fromkeys([*metered.local, *used]))
                if len(metered.local) > 1:
                    metered.notes.append(
                        f"The knobs move the engine between GPUs, so every trial is charged all {len(metered.local)},"
                        " idle or not. --gpus names fewer."
                    )
            elif used:
                metered.local = used
            self._fixed = True
            self._release([device for device in self._controls if device not in metered.local])
            self._sample_of |= {device.info.uuid: device.sample(0.0) for device in metered.local}
            if self._file and metered.local:
                write_json(self._file, [gpu.uuid for gpu in self.local])
        self._in_use = self._in_use or metered.sharing()
        for device in (device for device in used if device not in metered.local):
            stray = f"The engine runs on {device.info.label}, which is not among the GPUs that are charged."
            if not metered.named:
                raise Crashed(f"{stray} Name every GPU that a trial may use with --gpus.")
            if stray not in metered.notes:
                metered.notes.append(stray)

    def apply(self, settings: Settings) -> None:
        """Put the `gpu.*` settings in force, and every other GPU knob back as it was found."""
        wanted = GPU.part(settings)
        if wanted:
            self.claim(tuning=False)
        for knob, value in wanted.items():
            self.check(knob, [value])
        if wanted != self._in_force:
            self._in_force, self._idle_w = wanted, None  # a locked clock changes what an idle GPU draws
        clock = wanted.get(CLOCK)
        for control in self._controls.values():
            control.apply(wanted.get(POWER_LIMIT), clock and int(clock))

    def prepare(self, warm_up: Callable[[float, Callable[[], bool]], object]) -> None:
        """Read idle power, and let the temperature settle. `warm_up(seconds, done)` sends load until either ends it."""
        sources = self._metered.sources
        if self._idle_w is None:
            self._idle_w = idle_power_w(sources)
        if self._study.settle_s and any(sample.temperature_c is not None for sample in self._sample_of.values()):
            with sampling(sources, time.monotonic()) as meter:
                warm_up(self._study.settle_s, lambda: levelled_off(meter))

    def sampling(self, origin: float) -> AbstractContextManager[Meter]:
        return sampling(self._metered.sources, origin, self._idle_w)

    def close(self) -> None:
        self._release(list(self._controls))

    def _resume(self, file: Path) -> None:
        by_uuid = {device.info.uuid: device for device in self._metered.present}
        uuids = read_json(file, list[str])
        if missing := [uuid for uuid in uuids if uuid not in by_uuid]:
            raise InputError(f"{file.parent} was measured on {missing[0]}, which is not here. Choose another --out.")
        self._metered.local, self._fixed = [by_uuid[uuid] for uuid in uuids], True

    def _refuse_if_in_use(self) -> None:
        if self._in_use and not self._study.allow_live:
            raise InputError(
                f"{self._in_use}. Tuning and GPU knobs would disturb that work, and count its joules. Wait, choose"
                " other GPUs with --gpus, or add --allow-live."
            )

    def _take_control(self, wanted: set[str]) -> None:
        metered = self._metered
        new = [device for device in metered.local if device not in self._controls]
        if not wanted or not (new or wanted - self._proven):
            return
        self._refuse_if_in_use()
        if self._study.engine.url and metered.guessed and len(new) > 1 and any(map(other_engines, new)):
            raise InputError(
                "Can't tell which GPUs the server uses, and a GPU knob must not reach another server's."
                " Name them with --gpus."
            )
        for device in new:
            with uninterrupted():
                self._controls[device] = Control(device, self._say)
            self._as_found[device.info.uuid] = device.info
        if CLOCK in wanted - self._proven:
            warning = (
                "gpu.clock replaces any clock lock that you have set (nvidia-smi -lgc). NVML can't read one back, so"
                " the GPUs end unlocked: set yours again afterwards."
            )
            self._say(warning)
            metered.notes.append(warning)
        for device, control in self._controls.items():
            for knob in sorted((wanted | self._proven) if device in new else (wanted - self._proven)):
                control.prove(knob)
        self._proven |= wanted

    def _release(self, devices: list[Device]) -> None:
        with uninterrupted(), ExitStack() as stack:  # a failure on one GPU must not keep the others changed
            for device in devices:
                stack.callback(self._controls.pop(device).close)
