"""A container that we start, and its removal."""

import json
import re
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
from msgspec import Struct
from msgspec.structs import replace

from perwatt.engines.command import Command
from perwatt.engines.log import EngineLog
from perwatt.engines.process import Process
from perwatt.host import undo
from perwatt.host.signals import uninterrupted

_ID = re.compile(r"[0-9a-f]{12,64}")


class Created(Struct, frozen=True):
    client: tuple[str, ...]
    name: str  # random, so it identifies the container until `docker run` has printed its id
    id: str | None = None


class Container:
    """`docker run -d` creates it, and `docker logs -f` then follows it to its end."""

    def __init__(self, command: Command, log: EngineLog) -> None:
        assert command.docker
        self._created = Created(command.docker.client, f"perwatt-{uuid.uuid4().hex[:16]}")
        # No --rm: a container that fails at once would take its log with it.
        docker = command.docker.unnamed().with_option("detach").with_option("name", self._created.name)
        self._log, self._env = log, command.env
        self._record = undo.record("container", self._created)
        try:
            # The daemon runs the engine, and the invoking user may have no right to reach the daemon.
            self._client = Process(replace(command, docker=docker).words, self._env, log, as_user=False)
        except Exception:
            self._record.unlink()
            raise

    def exit_status(self) -> int | None:
        if (status := self._client.exit_status()) is None:
            return None
        if self._created.id is None:
            return status or self._follow()
        state = self._state()
        return None if state.get("Running") else int(state.get("ExitCode", status))

    def _follow(self) -> int | None:
        self._log.wait_for_end()
        printed = next(filter(_ID.fullmatch, reversed(list(self._log.lines))), self._created.name)
        self._created = replace(self._created, id=printed)
        undo.record("container", self._created, self._record)
        with uninterrupted():
            self._client.stop()
            self._client = Process([*self._created.client, "logs", "-f", printed], self._env, self._log, as_user=False)
        return None

    def _state(self) -> dict[str, Any]:
        with suppress(ValueError, LookupError, TypeError):
            return dict(json.loads(_docker(self._created.client, "inspect", self._created.id or "").stdout)[0]["State"])
        return {}

    def pids(self) -> set[int]:
        with suppress(psutil.Error):
            if pid := self._state().get("Pid"):
                return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
        return set()

    def stop(self) -> None:
        with uninterrupted():
            self._client.stop()
            if remove(self._created):
                self._record.unlink(missing_ok=True)


def remove(created: Created) -> bool:
    """Whether the container is gone."""
    answer = _docker(created.client, "rm", "-f", created.id or created.name)
    return answer.returncode == 0 or "no such container" in answer.stderr.lower()


def _docker(client: Sequence[str], *words: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [*client, *words], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120, process_group=0
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(words, 1, "", str(error))
