"""Servers that a benchmark starts on loopback, and ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

from perwatt.net.http import Unreachable, address_of, call

signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended then too


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def healthy(url):
    with contextlib.suppress(Unreachable):
        return call(address_of(url), "/health")[0] == 200
    return False


@contextlib.contextmanager
def started(*command):
    """The process, with its `url`, once /health answers."""
    port = free_port()
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0)
    process.url, ends_s = f"http://127.0.0.1:{port}", time.monotonic() + 300
    try:
        while not healthy(process.url):
            if process.poll() is not None or time.monotonic() > ends_s:
                raise SystemExit(f"This did not start: {' '.join(words)}")
            time.sleep(0.05)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def scripted(*flags):
    return started(sys.executable, "-m", "tests.standins.server", *flags)


def route(backends, *flags):
    return started(sys.executable, "-m", "perwatt", "route", *(f"--backend={each.url}" for each in backends), *flags)
