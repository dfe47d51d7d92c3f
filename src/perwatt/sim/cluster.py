"""The simulated servers, running: its engines, API servers and GPUs, and what they report."""

import itertools
import math
from collections import Counter

from msgspec.structs import replace

from perwatt.records.engine import EngineHistory
from perwatt.records.gpu import Gpu, GpuHistory, GpuSample
from perwatt.sim.engine import GAP_SIZES, Device, Engine, Parking
from perwatt.sim.frontend import Frontend
from perwatt.sim.scheduler import Scheduler
from perwatt.sim.startup import ClusterConfig, Machine
from perwatt.sim.step import StepModel

MOST_ENGINES = 2**20  # Each engine of each run draws its drafts from a seed of its own.


def gpus_of(machine: Machine) -> list[Gpu]:
    profile, settable = machine.gpu, machine.gpu.min_power_limit_w is not None
    limit_w = profile.power_limit_w if settable else None
    return [
        Gpu(
            uuid=f"GPU-simulated-{index:04}",
            name=profile.name,
            host="simulated" if machine.hosts == 1 else f"simulated-{machine.host_of(index)}",
            index=index % (machine.count // machine.hosts),
            memory_bytes=profile.memory_bytes,
            power_limit_w=limit_w,
            default_power_limit_w=limit_w,
            min_power_limit_w=profile.min_power_limit_w,
            max_power_limit_w=limit_w,
            min_sm_clock_mhz=round(profile.min_clock_mhz),
            max_sm_clock_mhz=round(profile.max_clock_mhz),
        )
        for index in range(machine.count)
    ]


def _parking(config: ClusterConfig) -> Parking | None:
    """A clock that is locked does not drop."""
    gpu = config.step.gpu
    if not config.idle_switch or config.step.clock_mhz:
        return None
    watts = gpu.idle_w * gpu.fit.idle_floor if gpu.parked_w is None else gpu.parked_w
    return Parking(min(watts, gpu.idle_w), gpu.min_clock_mhz, gpu.wake_ms / 1000)


class Cluster:
    def __init__(self, config: ClusterConfig, seed: int = 0) -> None:
        self._config, step = config, config.step
        model = StepModel(step)
        used = 1 + max(map(max, config.places))
        self._devices = [Device(model.idle_w, model.idle_clock_mhz, _parking(config)) for _ in range(used)]
        self._device_of = [min(i // step.tensor_parallel, used) for i in range(config.machine.count)]
        # A GPU that holds no model rests at its lowest clock, and is metered all the same.
        self._idle_w = [model.idle_w] * used + [step.gpu.idle_w * step.gpu.fit.idle_floor]
        self._devices.append(Device(self._idle_w[-1], step.gpu.min_clock_mhz))
        self.replicas: list[list[Engine]] = []
        seeds = itertools.count(seed * MOST_ENGINES)
        for groups in config.places:
            frontend = Frontend(step.gpu.fit, config.api_servers, config.stream_interval)
            self.replicas.append(
                [
                    Engine(
                        Scheduler(config.scheduler, next(seeds)),
                        model,
                        frontend,
                        self._devices[group],
                        overlap=step.overlap,
                        can_pace=config.can_pace,
                    )
                    for group in groups
                ]
            )
        self.engines = [engine for ranks in self.replicas for engine in ranks]
        self.histories = [
            EngineHistory(name=f"replica {replica}" + (f" rank {rank}" if len(ranks) > 1 else ""), samples=[])
            for replica, ranks in enumerate(self.replicas)
            for rank in range(len(ranks))
        ]
        self._samples: list[list[GpuSample]] = [[] for _ in self._devices]

    @property
    def joules(self) -> float:
        """Of all GPUs, up to the last sample."""
        return sum(self._samples[device][-1].energy_j or 0 for device in self._device_of)

    def joules_at(self, now_s: float) -> float:
        """Of all GPUs, without taking a sample."""
        return sum(self._devices[device].joules_at(now_s) for device in self._device_of)

    def sample(self, now_s: float) -> None:
        if self._samples[0] and self._samples[0][-1].t_s >= now_s:
            return
        for engine, history in zip(self.engines, self.histories, strict=True):
            engine.catch_up(now_s)
            history.samples.append(engine.sample(now_s, self._config.pace_s if self._config.can_pace else None))
        for device, samples in zip(self._devices, self._samples, strict=True):
            samples.append(device.sample(now_s, self._config.memory_used_bytes if device.engines else 0))

    def take_gaps(self) -> dict[str, list[tuple[float, int]]]:
        """Each class's gaps between chunks since the last call, and how often they came."""
        counts: Counter[tuple[str, int]] = Counter()
        for engine in self.engines:
            counts.update(engine.gaps)
            engine.gaps.clear()
        gaps: dict[str, list[tuple[float, int]]] = {}
        for (name, size), count in sorted(counts.items()):
            if count and self._config.stream_interval == 1:  # else a chunk is not a step
                gaps.setdefault(name, []).append((round(math.exp(size / GAP_SIZES), 6), count))
        return gaps

    def gpus(self) -> list[GpuHistory]:
        limit_w = self._config.step.power_limit_w
        return [
            GpuHistory(
                info=replace(gpu, power_limit_w=limit_w or gpu.power_limit_w),
                samples=self._samples[device],
                idle_power_w=self._idle_w[device],
            )
            for gpu, device in zip(gpus_of(self._config.machine), self._device_of, strict=True)
        ]
