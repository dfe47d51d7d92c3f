"""A Podman Quadlet: a unit whose [Container] section stands for a `podman run`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.read.definition import CannotChange, Written, lasts_at_least
from perwatt.deploy.read.host import INSTALL_PACE_FILES, PACE_MOUNTS
from perwatt.deploy.read.systemd import SystemdUnit, exec_words
from perwatt.records.errors import InputError

_OPTIONS = {
    "AddDevice": "--device", "PublishPort": "-p", "Volume": "-v", "Mount": "--mount", "ShmSize": "--shm-size",
    "AddCapability": "--cap-add", "DropCapability": "--cap-drop", "GroupAdd": "--group-add", "User": "--user",
    "UserNS": "--userns", "WorkingDir": "--workdir", "Ulimit": "--ulimit", "Tmpfs": "--tmpfs", "Memory": "--memory",
    "Secret": "--secret", "StopTimeout": "--stop-timeout", "DNS": "--dns", "AddHost": "--add-host",
}  # fmt: skip


class Quadlet(SystemdUnit):
    section, start_key = "Container", "Image"

    def read(self) -> None:
        self._read_drop_ins()
        own, env = self._environment("Service"), self._environment("Container")
        if not (images := self._values("Image")):
            raise InputError("its [Container] has no Image")

        def words(key: str) -> list[str]:
            return [new.value for text in self._values(key) for new in self._words(text, own)]

        options = [word for key, flag in _OPTIONS.items() for value in words(key) for word in (flag, value)]
        options = [
            self._volume(word) if flag == "-v" else word for flag, word in zip(["", *options], options, strict=False)
        ]
        options += ["--network", "host"] if "host" in words("Network") else []
        options += ["--security-opt", "label=disable"] if "true" in words("SecurityLabelDisable") else []
        arguments = [word for text in self._values("Exec")[-1:] for word in self._words(text, own)]
        entry = [word for text in self._values("Entrypoint")[-1:] for word in self._words(text, own)]
        image = self._words(images[-1], own)[0].value
        self.start(image, [*options, *words("PodmanArgs")], env, entry, arguments, client="podman")

    def _volume(self, value: str) -> str:
        source, colon, rest = value.partition(":")
        if source.startswith("."):
            return os.path.normpath(self.path.absolute().parent / source) + colon + rest
        return re.sub(r"^([^/]+)\.volume$", r"systemd-\1", source) + colon + rest

    def file_at(self, path: str) -> Path | str | None:
        return None

    def with_arguments(self, words: Sequence[str]) -> str:
        if self._values("Exec"):
            raise CannotChange("its command is written in a drop-in")
        return self._with_line(f"Exec={exec_words(list(words))}")

    def with_variable(self, name: str, value: str | None) -> str:
        if value is None:
            raise CannotChange(f"a Quadlet can't unset {name}")
        return self.with_own_variable(name, value)

    def with_pace_files(self) -> Written:
        unit = self
        for mount in PACE_MOUNTS:
            unit = unit if mount in unit._texts("Volume") else unit.reread(unit._with_line(f"Volume={mount}"))
        return Written(unit.text, steps=[INSTALL_PACE_FILES])

    def with_grace_period(self, seconds: int) -> Written:
        unit = self
        for section, key in (("Container", "StopTimeout"), ("Service", "TimeoutStopSec")):
            if not any(lasts_at_least(value, seconds) for value in unit._texts(key, section)[-1:]):
                unit = unit.reread(unit._with_setting(key, str(seconds), section))
        return Written(unit.text)

    def with_layout(self, deployment: Deployment) -> Written:
        raise CannotChange("a router can't be put before a Quadlet")
