"""The part of a `docker run` command that comes before the engine's arguments."""

import re
from collections.abc import Sequence
from functools import reduce
from pathlib import Path, PurePath

from msgspec import Struct
from msgspec.structs import replace

from perwatt.records.errors import InputError

CDI_GPU = "nvidia.com/gpu="  # starts a GPU's name for `--device`
# Every other option of `docker run` takes a value.
_SWITCHES = {
    "detach", "disable-content-trust", "init", "interactive", "no-healthcheck", "oom-kill-disable", "privileged",
    "publish-all", "quiet", "read-only", "replace", "rm", "sig-proxy", "tty", "use-api-socket",
}  # fmt: skip
_LONG = {
    "a": "attach", "d": "detach", "e": "env", "i": "interactive", "p": "publish", "P": "publish-all", "q": "quiet",
    "t": "tty", "u": "user", "v": "volume", "w": "workdir", "net": "network",
}  # fmt: skip
_MOUNT_KEYS = (("source", "src"), ("target", "destination", "dst"))
_PUBLISHED = re.compile(
    r"(?:(?P<host>.*):(?=\d*(?:-\d+)?:))?(?:(?P<outer>\d*)(?:-\d+)?:)?(?P<inner>\d+)(?:-(?P<last>\d+))?(?:/tcp)?"
)


class Option(Struct, frozen=True):
    name: str
    value: str | None
    words: tuple[str, ...]  # as written


class DockerRun(Struct, frozen=True):
    client: tuple[str, ...]  # `docker`, `sudo docker`, `podman --log-level error`
    options: tuple[Option, ...]
    image: str

    @property
    def words(self) -> tuple[str, ...]:
        return (*self.client, "run", *(word for option in self.options for word in option.words), self.image)

    @property
    def engine_version(self) -> str | None:
        """From the tag of an engine's own image. Other publishers tag by month, or by a version of their own."""
        tag = re.search(r":v?(\d\.\d+(?:\.\d+)*)", self.image) if self.is_engines_own else None
        return tag[1] if tag else None

    @property
    def is_engines_own(self) -> bool:
        """Whether the engine's makers publish the image. It may come through a mirror."""
        return bool(re.search(r"(?:^|/)(?:vllm|lmsysorg)/[^/]+$", self.image))

    def values(self, name: str) -> list[str]:
        return [option.value or "" for option in self.options if option.name == name]

    def without(self, *names: str) -> "DockerRun":
        return replace(self, options=tuple(option for option in self.options if option.name not in names))

    def unnamed(self) -> "DockerRun":
        """Drop the options for the container's name, restart policy, removal and terminal."""
        return self.without("name", "restart", "rm", "replace", "detach", "interactive", "tty", "attach", "cidfile")

    def with_option(self, name: str, value: str | None = None) -> "DockerRun":
        flag = {"detach": "-d", "env": "-e", "publish": "-p"}.get(name, f"--{name}")
        return replace(self, options=(*self.options, Option(name, value, (flag,) if value is None else (flag, value))))

    def with_env(self, name: str, value: str | None) -> "DockerRun":
        kept = (o for o in self.options if o.name != "env" or (o.value or "").partition("=")[0] != name)
        run = replace(self, options=tuple(kept))
        return run if value is None else run.with_option("env", f"{name}={value}")

    def host_path(self, path: str) -> Path | None:
        """Where a file of the container lies on the host, if it is mounted from there."""
        inside = PurePath(*self.values("workdir")[-1:], path)
        mounts = [volume.split(":")[:2] for volume in self.values("volume") if re.match(r"[./].*:", volume)]
        for mount in (dict(part.partition("=")[::2] for part in one.split(",")) for one in self.values("mount")):
            source, target = (next(filter(None, map(mount.get, keys)), "") for keys in _MOUNT_KEYS)
            mounts += [[source, target]] if mount.get("type") == "bind" and source and target else []
        for source, target in sorted(mounts, key=lambda mount: -len(mount[1])):
            if inside.is_relative_to(target):
                return Path(source, inside.relative_to(target))
        return None

    @property
    def on_host_network(self) -> bool:
        return "host" in self.values("network")

    def devices(self, visible: str | None) -> list[str]:
        """The GPUs that it is given: `all`, indexes or UUIDs. `visible` is its NVIDIA_VISIBLE_DEVICES."""
        named = [value.partition("=")[2] for value in self.values("device") if value.startswith(CDI_GPU)]
        for value in (value.strip("\"'").removeprefix("count=") for value in self.values("gpus")):
            if listed := re.search(r"device=([\w,-]+?)(,\w+=|\"|$)", value):
                named += listed[1].split(",")
            else:
                named += map(str, range(int(value))) if value.isdecimal() and int(value) < 100 else ["all"]
        # The NVIDIA runtime, which may be the host's default, obeys the variable, and engines' images set it to all.
        return named or (visible or "all").split(",")

    def with_devices(self, gpus: Sequence[str]) -> "DockerRun":
        """With these GPUs and no others, in the form in which it was given its own."""
        kept = tuple(o for o in self.options if not (o.name == "device" and (o.value or "").startswith(CDI_GPU)))
        run = replace(self, options=kept).without("gpus")
        if kept == self.options:  # The quotes belong to the value: Docker reads it as CSV.
            return run.with_option("gpus", f'"device={",".join(gpus)}"')
        return reduce(lambda one, gpu: one.with_option("device", CDI_GPU + gpu), gpus, run)

    @property
    def is_privileged(self) -> bool:
        return any(value != "false" for value in self.values("privileged"))

    def published(self, port: int) -> tuple[str, int | None] | None:
        """The host's address and port for a port of the container."""
        for match in filter(None, map(_PUBLISHED.fullmatch, self.values("publish"))):
            if int(match["inner"]) <= port <= int(match["last"] or match["inner"]):
                outer = int(match["outer"]) + port - int(match["inner"]) if match["outer"] else None
                return (match["host"] or "0.0.0.0").strip("[]"), outer
        return None


def split_docker(words: Sequence[str]) -> tuple[DockerRun, tuple[str, ...]] | None:
    """The `docker run ... IMAGE` in these words and what follows it, or None where they start no container."""
    program = next((i for i, word in enumerate(words[:4]) if PurePath(word).name in ("docker", "podman")), None)
    if program is None:
        return None
    if "run" not in words[program:] or "compose" in words[program : program + 2]:
        raise InputError("perwatt can start a container only from a `docker run ... IMAGE` command.")
    at = words.index("run", program)
    client = tuple(word for word in words[:at] if word != "container")
    options, rest = [], list(words[at + 1 :])
    while rest and rest[0].startswith("-"):
        options.append(_take_option(rest))
    if not rest:
        raise InputError("The `docker run` command names no image.")
    return DockerRun(client, tuple(options), rest[0]), tuple(rest[1:])


def _take_option(rest: list[str]) -> Option:
    word = rest.pop(0)
    if word.startswith("--"):
        name, equals, joined = word[2:].partition("=")
    else:
        name, equals, joined = word[1:2], word[2:], word[2:].removeprefix("=")
    name = _LONG.get(name, name)
    if name in _SWITCHES and not word.startswith("--") and word[2:3].isalpha():  # -itd
        rest.insert(0, f"-{joined}")
        return Option(name, None, (word[:2],))
    if equals or name in _SWITCHES:
        return Option(name, joined if equals else None, (word,))
    value = rest.pop(0) if rest else ""
    return Option(name, value, (word, value))
