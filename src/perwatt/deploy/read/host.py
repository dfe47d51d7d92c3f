"""What units and scripts share: a command line on a host, which may be a `docker run`."""

import re
from abc import abstractmethod
from pathlib import Path

from perwatt.deploy.deployment import INSTALLED
from perwatt.deploy.read.definition import CannotChange, Definition, Written
from perwatt.inputs.words import stands_alone, values_of, with_words_after, without_words
from perwatt.pace.file import MOUNTED

_INSTALL = f"sudo mkdir -p {INSTALLED} && sudo cp -r --no-preserve=mode {' '.join(MOUNTED)} {INSTALLED}"
INSTALL_PACE_FILES = f"Install the pacing files: `{_INSTALL}`"
PACE_MOUNTS = [f"{INSTALLED}/{name}:{INSTALLED}/{name}:ro" for name in MOUNTED]


class HostDefinition(Definition):
    takes_files = True
    on_host = True

    @abstractmethod
    def with_own_variable(self, name: str, value: str | None) -> str:
        """For an engine that is not in a container."""

    def with_variable(self, name: str, value: str | None) -> str:
        if not self.command.docker:
            return self.with_own_variable(name, value)
        given = [i for i, word in enumerate(self.words) if re.match(rf"(--env=)?{name}(=|$)", word.value)]
        for at in given[-1:]:
            first = at if self.words[at].value.startswith("-") else at - 1
            if not all(stands_alone(self.words, i) for i in (first, at)):
                raise CannotChange(f"{name} is set through a variable or in another file")
            return self.reread(without_words(self.text, self.words, first, at + 1)).with_variable(name, value)
        return self.text if value is None else self.with_option("-e", f"{name}={value}")

    def with_option(self, *words: str) -> str:
        """One more option of `docker run`."""
        assert self.command.docker
        before = values_of(self.words).index(self.command.docker.image) - 1
        if not stands_alone(self.words, before):
            raise CannotChange("its container's options come from a variable or another file")
        return with_words_after(self.text, self.words, before, words)

    def with_pace_files(self) -> Written:
        found = self
        for mount in PACE_MOUNTS:
            if (docker := found.command.docker) and mount not in docker.values("volume"):
                found = found.reread(found.with_option("-v", mount))
        return Written(found.text, steps=[INSTALL_PACE_FILES])

    def with_grace_period(self, seconds: int) -> Written:
        needs_option = (docker := self.command.docker) and not docker.values("stop-timeout")
        return Written(self.with_option("--stop-timeout", str(seconds)) if needs_option else self.text)

    def file_at(self, path: str) -> Path | str | None:
        return Path(path) if Path(path).is_absolute() else None
