"""An engine that a shell script or a Slurm job starts."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePath

from perwatt.deploy.read.command_scan import Scanner
from perwatt.deploy.read.definition import CannotChange
from perwatt.deploy.read.host import HostDefinition
from perwatt.deploy.text.script import Launch, image_position, is_worker, launches_in, names_engine
from perwatt.engines.known import ENGINES
from perwatt.inputs.words import Span, Word, fixed_word, located, stands_alone, values_of
from perwatt.records.errors import InputError

_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".job")
# A trial can use these as the script does. Others, such as srun and ssh, may reach another machine.
_LOCAL_PROGRAMS = re.compile(r"python[\d.]*|uv|numactl|taskset|nice|stdbuf|vllm|sglang|llama-server")
_CONTAINER_CLIENTS = ("docker", "podman")


class ShellScript(HostDefinition):
    """NAME is the number of an engine among those that the script starts, from 1."""

    noun = "engine"

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        has_command = path.suffix not in (".yaml", ".yml", ".json", ".service", ".container") and any(
            names_engine(line) and not re.match(r"\s*(?:-\s|\w+(?::\s|=\S+ ))", line) for line in text.split("\n")
        )
        is_other = re.search(r"^\s*(?:\[Service\]|\[Container\]|services:|apiVersion:)", text, re.M)
        if not (re.match(r"\s*#(?:!|SBATCH)", text) or path.suffix in _SUFFIXES or (has_command and not is_other)):
            return None
        if not (launches := _launches(text)):
            raise InputError("it does not start vLLM, SGLang or llama.cpp by name, so their flags can't be seen")
        serving = [one for one in launches if not is_worker(values_of(one.words))] or launches
        likely = [one for one in serving if one.certain] or serving[:1]
        return {str(number): one in likely for number, one in enumerate(launches, 1)}

    def read(self) -> None:
        self._launch = launch = _launches(self.text)[int(self.name) - 1]
        self.take(launch)
        self.words, self._launcher = _without_launcher(launch.words)
        if self._launcher:
            self.obstacles.append(f"it starts the engine through `{self._launcher}`")
        self.line = (*(f"{name}={value}" for name, value in launch.env.items()), *values_of(self.words))
        self.notes.append(
            "No other line of the script is run or simulated. For a real trial, activate its environment."
        )

    def with_own_variable(self, name: str, value: str | None) -> str:
        first = self.words[0]
        if self._launcher or value is None or first.run is None or self._launch.start is None:
            raise CannotChange(f"{name} can't be set for the engine's command alone")
        if not stands_alone(self.words, 0):
            raise CannotChange("its command comes from a variable")
        assignment = f"{name}={first.spell(value)}"
        before = self.text[self._launch.start : first.start]
        before, count = re.subn(rf"""(?<!\S){name}=(?:'[^']*'|"[^"]*"|\S)*""", lambda _: assignment, before)
        return (
            self.text[: self._launch.start] + (before if count else f"{assignment} {before}") + self.text[first.start :]
        )

    def secret_spans(self, text: str, public: Collection[str]) -> list[Span]:
        return [(start, end) for start, end, _ in Scanner(public=public).spans_in_script(text)]


def _launches(text: str) -> list[Launch]:
    """A function that is called twice in the same way counts once."""
    found = launches_in(located(text), os.environ)
    return list({tuple(values_of(one.words)): one for one in found}.values())


def _without_launcher(words: list[Word]) -> tuple[list[Word], str | None]:
    """The engine's own words, and the program such as `srun` or `apptainer` that stood before them."""
    values = values_of(words)
    programs = [PurePath(value).name for value in values]
    client = programs[programs[0] == "sudo" :][:3]
    has_block = any(name in ("sh", "bash") for name in programs)
    if _LOCAL_PROGRAMS.fullmatch(programs[0]) or (
        client[0] in _CONTAINER_CLIENTS and "run" in client and not has_block
    ):
        return words, None
    own = next((i for i in range(len(values)) if _starts_at(programs, i)), None)
    if own == 0:
        return words, None
    if own is not None and client[0] in _CONTAINER_CLIENTS and (image := image_position(values)) and image < own:
        container = map(fixed_word, ("docker", "run", "--entrypoint=", values[image]))  # The image gives the version.
        return [*container, *words[own:]], f"{programs[0]} run ... sh -c"
    if own is not None:
        return words[own:], programs[0]
    image = image_position(values) or 0
    spec = next((spec for spec in ENGINES.values() if re.search(spec.image, values[image])), ENGINES["vllm"])
    return [*map(fixed_word, spec.image_command), *words[image + 1 :]], programs[0]


def _starts_at(programs: list[str], index: int) -> bool:
    """Whether the engine's program, or the Python that runs its module, is this word."""
    at = index + 2 if programs[index + 1 : index + 2] == ["-m"] else index
    return any(re.match(spec.program, " ".join(programs[at : at + 2])) for spec in ENGINES.values())
