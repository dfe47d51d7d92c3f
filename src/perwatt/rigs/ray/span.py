"""The GPUs of one engine that spans nodes: each node meters and controls its own."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from msgspec.structs import replace

from perwatt.gpu.nvml import devices
from perwatt.gpu.tenants import other_engines
from perwatt.host.signals import uninterrupted
from perwatt.records.errors import InputError
from perwatt.records.gpu import Gpu, GpuHistory
from perwatt.records.settings import Settings
from perwatt.records.study import Study, Target
from perwatt.rigs.gpu_waits import levelled_off
from perwatt.rigs.gpus import Gpus
from perwatt.rigs.protocol import Say
from perwatt.rigs.ray.cluster import Node, Remote, connected


class NodeGpus(Gpus):
    """On a node. A running engine's are the GPUs that carry a model; a new engine may land on any."""

    def __init__(self, study: Study, say: Say) -> None:
        present = devices()
        if study.gpus:
            wanted = [name.lower() for name in study.gpus]
            mine = [d for d in present if str(d.info.index) in wanted or d.info.uuid.lower() in wanted]
        else:
            mine = [device for device in present if not study.engine.url or other_engines(device)]
        uuids = tuple(device.info.uuid for device in mine) or ("none",)
        super().__init__(
            replace(study, engine=Target(command=study.engine.command), gpus=uuids, dcgm=()), env={}, say=say
        )
        self._sampling = ExitStack()

    def settle(self) -> bool:
        """Read idle power. Returns whether the GPUs are to be warmed up."""
        asked: list[float] = []
        self.prepare(lambda seconds, _: asked.append(seconds))
        return bool(asked)

    def begin_sampling(self, elapsed_s: float) -> None:
        # Hosts' clocks differ, so the run's clock travels as the time since its origin. One hop's delay is the error.
        self._meter = self._sampling.enter_context(self.sampling(time.monotonic() - elapsed_s))

    def joules(self, last_s: float) -> float | None:
        return self._meter.joules(last_s)

    def levelled_off(self) -> bool:
        return levelled_off(self._meter)

    def end_sampling(self) -> list[GpuHistory]:
        self._sampling.close()
        return self._meter.histories()


class SpanGpus:
    """What a local rig asks of `Gpus`, for every node that has GPUs of the engine."""

    local: list[Gpu] = []  # No layout is made from them: the engine places its own workers.
    engine_env: dict[str, str] = {}

    def __init__(self, nodes: Sequence[Node], study: Study, say: Say, *, only_read: bool = False) -> None:
        self._study = study
        hosts = {node.address: node for node in nodes}.values()
        self._remotes = self._all = [Remote(node, 0, say) for node in hosts]
        self._pool = ThreadPoolExecutor(len(self._remotes))
        self._histories: list[GpuHistory] = []
        try:
            list(self._pool.map(Remote.wait_until_placed, self._remotes))
            if not only_read:
                self._each("guard")
            self._each("hold", NodeGpus, study)
            found = dict(zip(self._remotes, self._each("gpus"), strict=True))
            self._remotes = [remote for remote, gpus in found.items() if gpus]
            self.gpus = [r.node.hosting(gpu) for r, gpus in found.items() for gpu in gpus]
            self._check_named()
            self.measures_energy = bool(self._remotes) and all(self._each("measures_energy"))
            self._ask_again()
        except BaseException:
            self.close()
            raise

    def _check_named(self) -> None:
        known = {"none", *(name for gpu in self.gpus for name in (str(gpu.index), gpu.uuid.lower()))}
        for name in self._study.gpus:
            if name.lower() not in known:
                raise InputError(
                    f'--gpus: no node has a GPU "{name}". Give indexes, which count on every node, or whole UUIDs.'
                )
        if self._study.dcgm:
            raise InputError("With --ray, each node meters its own GPUs. Leave out --dcgm.")

    def _ask_again(self) -> None:
        each = [set(permitted) for permitted in self._each("permitted")]
        self.permitted = tuple(sorted(set.intersection(*each))) if each else ()
        which = "those that carry a model" if self._study.engine.url else "every GPU of the cluster"
        charged = f"GPUs charged: {len(self.gpus)} ({'those named' if self._study.gpus else which})."
        self.notes = list(dict.fromkeys([charged, *(note for notes in self._each("notes") for note in notes)]))

    def _each(self, name: str, *args: Any, **keywords: Any) -> list[Any]:
        return list(self._pool.map(lambda remote: remote.call(name, *args, **keywords), self._remotes))

    def check(self, knob: str, values: Sequence[Any]) -> None:
        if not self._remotes:
            raise InputError(f"{knob}: no node has a GPU of the engine. Name the GPUs with --gpus.")
        self._each("check", knob, values)
        self._ask_again()

    def claim(self, *, tuning: bool) -> None:
        self._each("claim", tuning=tuning)
        self._ask_again()

    def engine_started(self, pids: Collection[int]) -> None:
        """Its workers are Ray's children, not ours, so the GPUs stay as they were chosen."""

    def apply(self, settings: Settings) -> None:
        self._each("apply", dict(settings))

    def prepare(self, warm_up: Callable[[float, Callable[[], bool]], object]) -> None:
        if any(self._each("settle")):
            with self.sampling(time.monotonic()):
                warm_up(self._study.settle_s, lambda: all(self._each("levelled_off")))

    @contextmanager
    def sampling(self, origin: float) -> Iterator["SpanGpus"]:
        list(self._pool.map(lambda remote: remote.call("begin_sampling", time.monotonic() - origin), self._remotes))
        try:
            yield self
        finally:
            found = zip(self._remotes, self._each("end_sampling"), strict=True)
            self._histories = [replace(h, info=r.node.hosting(h.info)) for r, each in found for h in each]

    def joules(self, last_s: float) -> float | None:
        each = self._each("joules", last_s)
        return None if not each or None in each else float(sum(each))

    def histories(self) -> list[GpuHistory]:
        return self._histories

    def close(self) -> None:
        with uninterrupted(), ThreadPoolExecutor() as pool:
            list(pool.map(Remote.close, self._all))
            self._all = []


@contextmanager
def watching_gpus(address: str, url: str | None, gpus: Sequence[str], say: Say) -> Iterator[SpanGpus]:
    """For the doctor, which changes nothing."""
    study = Study(engine=Target(url=url), workload={}, gpus=tuple(gpus))
    with connected(address) as nodes, closing(SpanGpus(nodes, study, say, only_read=True)) as watched:
        yield watched
