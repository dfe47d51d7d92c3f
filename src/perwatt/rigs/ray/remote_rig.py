"""Rigs for trials side by side: each runs on one node, with GPUs of its own."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perwatt.engines.command import command_of
from perwatt.engines.spec import gpus_each
from perwatt.host.files import hand_over, make_folder
from perwatt.host.signals import uninterrupted
from perwatt.records.errors import Crashed, InputError, NodeLost
from perwatt.records.fidelity import Continuation, TokenPrompt
from perwatt.records.load import Load
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Progress, Run
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.rigs.protocol import Say
from perwatt.rigs.ray.cluster import Node, Remote
from perwatt.rigs.ray.node_rig import NodeRig


class RemoteRig:
    """The Rig protocol, over a NodeRig. Any call may raise NodeLost."""

    def __init__(self, remote: Remote, place: int, study: Study, folder: Path) -> None:
        self._remote, self._study, self._folder = remote, study, folder
        self._facts: RigFacts = remote.call("facts")
        self._logs: dict[str, Path] = {}
        # The name outlasts a restart of Ray, and changes with the GPUs, so that a resume finds each rig's own runs.
        gpus = "".join(gpu.uuid for gpu in self._facts.gpus)
        own = hashlib.sha256(gpus.encode()).hexdigest()[:6] if gpus else str(place)
        self.name = f"{remote.node.address.replace(':', '_')}-{own}"

    @property
    def facts(self) -> RigFacts:
        gpus = [self._remote.node.hosting(gpu) for gpu in self._facts.gpus]
        return replace(self._facts, command=self._study.engine.command, gpus=gpus)

    def check(self, knob: str, values: Sequence[Any]) -> None:
        self._call("check", knob, values)

    def apply(self, settings: Settings, *, fresh_start: bool = False, live_pace: bool = False) -> None:
        self._call("apply", dict(settings), fresh_start=fresh_start, live_pace=live_pace)

    def run(self, load: Load, watch: Callable[[Progress], bool] | None = None) -> Run:
        def look() -> None:
            if watch and (progress := self._remote.call("progress")) and watch(progress):
                self._remote.call("end_run")

        run: Run = self._call("measure", load, meanwhile=look)
        return replace(run, gpus=[replace(gpu, info=self._remote.node.hosting(gpu.info)) for gpu in run.gpus])

    def generate(self, conversations: Sequence[list[dict[str, Any]]], fields: dict[str, Any]) -> list[str]:
        return list(self._call("generate", conversations, fields))

    def continuations(self, prompts: Sequence[TokenPrompt], tokens: Sequence[int]) -> list[Continuation] | None:
        found: list[Continuation] | None = self._call("continuations", prompts, tokens)
        return found

    def rest(self) -> None:
        self._call("rest")

    def now_s(self) -> float:
        return time.monotonic()

    def set_deadline(self, at_s: float | None) -> None:
        with suppress(NodeLost):  # The next trial will find that out.
            self._remote.call("set_time_left", None if at_s is None else at_s - self.now_s())

    def close(self) -> None:
        self._remote.close()

    def _call(self, name: str, *args: Any, **keywords: Any) -> Any:
        try:
            result = self._remote.call(name, *args, **keywords)
        except Crashed as crash:
            reason, there = str(crash), self._catch_up()
            for log, here in self._logs.items():
                reason = reason.replace(f"{there}/{log}", str(here))
            raise Crashed(reason, crash.cause) from None
        self._catch_up()
        return result

    def _catch_up(self) -> str:
        """Fetch the facts and the logs. Returns the logs' folder on the node."""
        self._facts = self._remote.call("facts")
        there, gained = self._remote.call("new_log_text")
        for name, text in gained.items():
            if name not in self._logs:
                folder = make_folder(self._folder / "logs" / self.name)
                self._logs[name] = folder / f"{len(list(folder.iterdir())) + 1:03}-{name.partition('-')[2]}"
            with self._logs[name].open("ab") as file:
                file.write(text)
            hand_over(self._logs[name])
        return str(there)


@contextmanager
def open_remote_rigs(
    nodes: Sequence[Node], study: Study, folder: Path, *, tuning: bool, say: Say, most: int | None
) -> Iterator[list[RemoteRig]]:
    if study.gpus not in ((), ("none",)) or study.dcgm:
        raise InputError(
            "Ray hands each trial its GPUs. Leave out --gpus and --dcgm, or add --nodes for one engine across nodes."
        )
    places = _places(nodes, study)[:most]
    named = {name for kind in study.workload.values() for name in (kind.trace, kind.prompts) if name}
    files = {name: Path(name).read_bytes() for name in named}
    remotes = [Remote(node, gpus, say) for node, gpus, _ in places]

    def opened(remote: Remote, place: int) -> RemoteRig:
        remote.wait_until_placed()
        remote.call("guard")
        remote.call("hold", NodeRig, study, files, tuning, os.environ.get("OPENAI_API_KEY", ""))
        return RemoteRig(remote, place, study, folder)

    with ThreadPoolExecutor(2 * len(remotes)) as pool:
        try:
            yield list(pool.map(opened, remotes, [place for _, _, place in places]))
        finally:
            with uninterrupted():
                list(pool.map(Remote.close, remotes))


def _places(nodes: Sequence[Node], study: Study) -> list[tuple[Node, int, int]]:
    """For each rig: its node, its number of GPUs, and its place among the rigs of that host."""
    width = _widest(study) if any(node.gpus for node in nodes) else 0
    places: list[tuple[Node, int, int]] = []
    for node in nodes:
        on_host = sum(other.address == node.address for other, _, _ in places)
        room = min(study.trials_per_node - on_host, node.free_gpus // width if width else study.trials_per_node)
        places += [(node, width, on_host + i) for i in range(room)]
    if not places:
        raise InputError(
            f"A trial needs {width} GPUs, and no node has so many free. For one engine across nodes, add --nodes N."
        )
    return places


def _widest(study: Study) -> int:
    """The GPUs of the widest replica that a knob asks for. More replicas than that share them."""
    command = command_of(study.engine)
    assert command  # A study with a URL runs on the local rig.
    each = [{knob: value} for knob, values in study.knobs.items() for value in values]
    return max(gpus_each(command.with_settings(settings).flags) for settings in [{}, *each])
