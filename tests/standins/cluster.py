"""A real Ray cluster of two nodes on loopback, in a network namespace of its own.

Ray listens on every interface whatever address it is given, so a cluster starts only where loopback is the only one:

    python -m tests.isolated COMMAND...
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from perwatt.engines.address import free_port
from tests.isolated import require_isolation
from tests.waiting import wait_until

ADDRESSES = ("127.0.0.2", "127.0.0.3")
RAY_ENV = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
}


class Cluster:
    def __init__(self, folder: Path):
        self.address, self.folder, self.nodes = f"{ADDRESSES[0]}:{free_port()}", folder, {}

    def start(self, address, gpus=0, env=None):
        """Each node has undo records of its own, as a real host has."""
        home = self.folder / address
        home.mkdir(exist_ok=True)
        # Even with usage statistics off, a head without this file asks the cloud metadata addresses who hosts it.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        head = ["--head", "--port", self.address.split(":")[1], "--include-dashboard=false", "--disable-usage-stats"]
        role = [*head, "--temp-dir", self.folder] if address == ADDRESSES[0] else ["--address", self.address]
        sizes = ["--num-cpus", "1", "--num-gpus", str(gpus), "--object-store-memory", str(80 << 20)]
        ports = ["--min-worker-port", "0", "--max-worker-port", "0", "--dashboard-agent-listen-port", "0"]
        own = {"HOME": str(home), "PERWATT_STATE_DIR": str(home / "state"), "RAY_NODE": str(home)}
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--node-ip-address", address]
        with (home / "log").open("w") as log:
            self.nodes[address] = subprocess.Popen(
                [*command, *role, *sizes, *ports],
                env=os.environ | own | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(lambda: self.nodes[address].poll() is not None or "--block" in (home / "log").read_text(), 120)
        assert self.nodes[address].poll() is None, (home / "log").read_text()

    def kill(self, address, *, everything=False):
        """SIGKILL to Ray's own processes on a node, or to all that ran there."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                ours = os.getsid(process.pid) == self.nodes[address].pid
                if ours or (everything and process.environ().get("RAY_NODE") == str(self.folder / address)):
                    process.kill()
        self.nodes[address].wait()


@contextmanager
def ray_cluster(gpus=0, envs=({}, {})):
    require_isolation()
    os.environ.update(RAY_ENV)
    # Ray's sockets live here, and a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder))
        try:
            for address, env in zip(ADDRESSES, envs, strict=False):
                cluster.start(address, gpus, env)
            yield cluster
        finally:
            for address in cluster.nodes:
                cluster.kill(address, everything=True)
