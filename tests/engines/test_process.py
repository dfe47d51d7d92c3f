import os
import subprocess
import sys
import time

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from perwatt.engines import process
from perwatt.engines.address import free_port, port_in_use
from perwatt.engines.leftovers import end_leftovers
from perwatt.engines.log import EngineLog
from perwatt.engines.process import Family, Process
from perwatt.host import undo
from perwatt.host.secrets import Redactor
from perwatt.host.undo import ProcessId
from tests.waiting import gone

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def started(script, tmp_path, lines):
    log = EngineLog(tmp_path / "log", Redactor())
    child = Process(["sh", "-c", script], {}, log)
    while len(log.lines) < lines:
        time.sleep(0.01)
    return child, list(log.lines)


def test_stopping_ends_children_that_left_the_session_lost_their_mark_or_ignore_sigterm(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "GRACE_S", 0.2)
    script = "trap '' TERM; (setsid sleep 99 & echo $!); (env -i sleep 99 & echo $!); echo $$; sleep 99"
    child, pids = started(script, tmp_path, 3)
    child.stop()
    assert all(gone(int(pid)) for pid in pids)
    assert list(undo.state_folder().glob("*.json")) == []


def test_stopping_ends_the_children_of_a_parent_that_died(tmp_path):
    child, (orphan,) = started("env -i sleep 99 & echo $!", tmp_path, 1)
    while child.exit_status() is None:
        time.sleep(0.01)
    child.stop()
    assert gone(int(orphan))


@needs_root
def test_under_sudo_the_engine_and_its_log_belong_to_the_invoking_user(tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "65534")
    monkeypatch.setenv("SUDO_GID", "65534")
    child, lines = started("id -u; id -G; echo $USER", tmp_path, 3)
    child.stop()
    assert lines == ["65534", "65534", "nobody"]
    assert (tmp_path / "log").stat().st_uid == 65534


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "99"], start_new_session=True) as child:
        yield child
        child.kill()


def left_by_a_dead_perwatt(*seen):
    path = undo.record("process", Family("mark", seen))
    record = msgspec.json.decode(path.read_bytes())
    record["owner"]["started"] -= 1
    path.write_bytes(msgspec.json.encode(record))
    return path


def test_a_leftover_is_ended_but_not_a_live_runs_engine(bystander):
    undo.record("process", Family("mark", (ProcessId.of(bystander.pid),)))
    assert list(end_leftovers()) == []
    left_by_a_dead_perwatt(ProcessId.of(bystander.pid))
    assert list(end_leftovers()) == [(True, "Ended 1 leftover process of a killed run.")]
    assert gone(bystander.pid)


@pytest.mark.parametrize("differs", [{"started": 1.0}, {"boot_id": "an earlier boot"}])
def test_a_reused_process_id_is_never_ended(bystander, differs):
    record = left_by_a_dead_perwatt(replace(ProcessId.of(bystander.pid), **differs))
    assert list(end_leftovers()) == []
    assert not gone(bystander.pid)
    assert not record.exists()


@needs_root
def test_another_users_record_cannot_have_our_process_ended(bystander):
    os.chown(left_by_a_dead_perwatt(ProcessId.of(bystander.pid)), 65534, 65534)
    list(end_leftovers())
    assert psutil.Process(bystander.pid).status() != psutil.STATUS_ZOMBIE


def test_stop_waits_for_the_threads_of_a_process_whose_main_thread_has_ended(tmp_path):
    port = free_port()
    server = (
        "import ctypes, socket, threading, time\n"
        f"listener = socket.create_server(('127.0.0.1', {port}))\n"
        "threading.Thread(target=time.sleep, args=(20,)).start()\n"
        "ctypes.CDLL(None).pthread_exit(None)\n"
    )
    started = process.Process([sys.executable, "-c", server], {}, EngineLog(tmp_path / "log", Redactor()))
    (pid,) = started.pids()
    deadline = time.monotonic() + 15
    while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        time.sleep(0.01)
    assert port_in_use(port)
    started.stop()
    assert not port_in_use(port)
