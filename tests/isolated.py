"""Runs a command in a network namespace of its own, which has only loopback:

    python -m tests.isolated COMMAND...

It is for programs that listen on every interface whatever address they are given: Ray, SGLang, containers, Kubernetes.
"""

import fcntl
import os
import socket
import struct
import sys

import psutil

SET_FLAGS, UP = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP


def require_isolation():
    assert {name for name, stats in psutil.net_if_stats().items() if stats.isup} == {"lo"}, __doc__


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        os.execvp("unshare", ["unshare", "-rn", sys.executable, "-m", "tests.isolated", "--inside", *sys.argv[1:]])
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sh22x", b"lo", UP))  # A new namespace's loopback is down.
    os.execvp(sys.argv[2], sys.argv[2:])
