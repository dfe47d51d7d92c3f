"""Starting a process, and stopping it together with all its descendants."""

import os
import pwd
import signal
import subprocess
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from io import BufferedReader
from typing import Any, cast

import psutil
from msgspec import Struct

from perwatt.engines.log import EngineLog
from perwatt.host import undo
from perwatt.host.files import invoking_user
from perwatt.host.signals import uninterrupted
from perwatt.host.undo import ProcessId, has_exited
from perwatt.records.errors import Crashed

MARK = "PERWATT_STARTED"
GRACE_S = 10.0  # vLLM hangs on SIGTERM while a stream is open, so SIGKILL must follow.


class Family(Struct, frozen=True):
    """The processes that we started. Those that we have not seen yet are found by a mark in their environment."""

    mark: str
    seen: tuple[ProcessId, ...] = ()


class Process:
    def __init__(self, words: Sequence[str], env: Mapping[str, str | None], log: EngineLog, *, as_user: bool = True):
        """With `as_user`, a process started under sudo runs as the user who ran sudo."""
        self._family = Family(uuid.uuid4().hex)
        user, user_env = _as_invoking_user() if as_user else ({}, {})
        merged = {**os.environ, "PYTHONUNBUFFERED": "1", **user_env, **env, MARK: self._family.mark}
        self._record = undo.record("process", self._family)
        try:
            self._child = subprocess.Popen(
                words,
                env={name: value for name, value in merged.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches only us, so that the clients close before the engine does.
                **user,
            )
        except OSError as error:
            self._record.unlink()
            hint = " sudo resets PATH: give the program's full path." if user else ""
            raise Crashed(f"Can't run {words[0]}: {error.strerror}.{hint}") from None
        log.follow(cast(BufferedReader, self._child.stdout))
        self._remember([self._child.pid])

    def exit_status(self) -> int | None:
        """None while it runs; negative for a signal."""
        # The child is not reaped until `stop`, so that its pid, which is also its session id, can't be reused.
        if self._child.returncode is not None:
            return self._child.returncode
        ended = os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)

    def pids(self) -> set[int]:
        """Its pid and its descendants'. They are recorded, because they can't be traced to it after it dies."""
        with suppress(psutil.Error):
            if self.exit_status() is None:
                self._remember(child.pid for child in psutil.Process(self._child.pid).children(recursive=True))
        return {process.pid for process in self._family.seen}

    def _remember(self, pids: Iterable[int]) -> None:
        known = {process for process in self._family.seen if process.alive()}
        for pid in pids:
            with suppress(OSError, psutil.Error):
                known.add(ProcessId.of(pid))
        if known - set(self._family.seen):
            self._family = Family(self._family.mark, tuple(known))
            undo.record("process", self._family, self._record)

    def stop(self) -> None:
        with uninterrupted():
            end_family(self._family, session=self._child.pid if self._child.returncode is None else None)
            if not members(self._family):
                self._record.unlink(missing_ok=True)
            self._child.poll()


def members(family: Family, session: int | None = None, uid: int | None = None) -> list[psutil.Process]:
    """The live processes in the sessions of the family's members. With `uid`, only that user's."""
    seen = {process.pid for process in family.seen if process.alive()}
    sessions, everyone = {session}, []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            if not has_exited(process) and uid in (None, process.uids().real):
                everyone.append((process, os.getsid(process.pid)))
                if process.pid in seen or process.environ().get(MARK) == family.mark:
                    sessions.add(everyone[-1][1])
    return [process for process, own in everyone if own in sessions and own != os.getsid(0)]


def end_family(family: Family, session: int | None = None, uid: int | None = None) -> int:
    """SIGTERM, a wait, then SIGKILL. Returns how many processes there were."""
    first = left = members(family, session, uid)
    for number, wait_s in [(signal.SIGTERM, GRACE_S), (signal.SIGKILL, GRACE_S), (signal.SIGKILL, 1.0)]:
        for process in left:
            with suppress(psutil.Error):
                process.send_signal(number)  # psutil refuses a process id that has been reused
        deadline = time.monotonic() + wait_s
        while (left := [process for process in left if _running(process)]) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not (left := list({*left, *members(family, session, uid)})):
            break
    return len(first)


def _running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and not has_exited(process)
    return False


def _as_invoking_user() -> tuple[dict[str, Any], dict[str, str]]:
    """Arguments for Popen, and the variables that sudo changed."""
    if not (ids := invoking_user()):
        return {}, {}
    uid, gid = ids
    with suppress(KeyError):
        user = pwd.getpwuid(uid)
        arguments = {"user": uid, "group": gid, "extra_groups": os.getgrouplist(user.pw_name, gid)}
        return arguments, {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
    return {"user": uid, "group": gid, "extra_groups": []}, {}
