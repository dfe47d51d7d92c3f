"""Joining a Ray cluster, and calling an object that lives on one of its nodes."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from perwatt.host.signals import ENDING
from perwatt.net.url import parse_url
from perwatt.records.errors import InputError, NodeLost, PerwattError
from perwatt.records.gpu import Gpu
from perwatt.rigs.protocol import Say
from perwatt.rigs.ray.host import Host

POLL_S = 1.0  # as often as a local rig reports progress
PLACING_S = 120.0  # a busy node is slow to start a worker and import perwatt
CLOSING_S = 180.0  # an engine may take minutes to let go of its GPUs


class Node(Struct, frozen=True):
    id: str
    address: str
    free_gpus: int
    gpus: int

    def hosting(self, gpu: Gpu) -> Gpu:
        return replace(gpu, host=self.address)


@contextmanager
def connected(address: str) -> Iterator[list[Node]]:
    """The live nodes. It never starts a cluster: Ray's own start-up calls outside addresses."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray. In perwatt's folder, run: pip install '.[ray]'") from None
    if address == "auto" and (named := os.environ.get("RAY_ADDRESS")):  # Ray would start a cluster for `local`.
        address = named
    _check_reachable(address)
    handlers = {number: signal.getsignal(number) for number in ENDING}
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"Can't join the Ray cluster at {address}: {error}") from None
    try:
        for number, handler in handlers.items():  # Ray's own SIGTERM handler exits without our clean-up's status.
            if signal.getsignal(number) is not handler:  # Off the main thread, Ray sets none, and nor can we.
                signal.signal(number, handler)
        with redirect_stdout(sys.stderr):  # Ray prints cluster events on stdout, which would break --json.
            yield _nodes()
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    if address == "auto":
        return
    url = parse_url(address)
    if "/" in address or not url or not url.parts.port:
        raise InputError(
            f'--ray and RAY_ADDRESS take the head\'s HOST:PORT, such as 10.0.0.1:6379, or auto; not "{address}".'
        )
    try:
        socket.create_connection((url.host, url.port), timeout=10).close()
    except OSError as error:
        raise InputError(f"No Ray head answers at {address}: {error.strerror or error}.") from None


def _nodes() -> list[Node]:
    import ray
    from ray._private.state import available_resources_per_node  # Ray's public calls give only the cluster's sum

    free = available_resources_per_node()  # type: ignore[no-untyped-call]
    nodes = [
        Node(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            free_gpus=int(free.get(node["NodeID"], {}).get("GPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]
    return sorted(nodes, key=lambda node: node.address)


def _cause(failure: Exception) -> str:
    import ray

    if isinstance(failure, ray.exceptions.OutOfMemoryError):
        return "Ray ended its trial because the host's memory was nearly full: see RAY_memory_usage_threshold."
    lines = [line.strip() for line in str(failure).splitlines() if line.strip()] or [type(failure).__name__]
    return f"Ray says: {lines[-1][:300]}"


class Remote:
    """An object on a node, with a given number of the node's GPUs reserved for it."""

    def __init__(self, node: Node, gpus: int, say: Say) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.node, self._say, self._closing = node, say, False
        pinned = NodeAffinitySchedulingStrategy(node.id, soft=False)
        options = {"num_cpus": 0, "num_gpus": gpus, "max_concurrency": 4, "scheduling_strategy": pinned}
        self._actor: Any = ray.remote(Host).options(**options).remote()

    def wait_until_placed(self) -> None:
        import ray

        try:
            ray.get(self._actor.call.remote("ready", (), {}), timeout=PLACING_S)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(
                f"Can't run perwatt on the node {self.node.address}: {cause} Every node needs the same perwatt, "
                "installed beside Ray, and its GPUs free."
            ) from None

    def call(self, name: str, *args: Any, meanwhile: Callable[[], None] | None = None, **keywords: Any) -> Any:
        """The method's result, or its error. Raises NodeLost."""
        import ray

        try:
            pending = self._actor.call.remote(name, args, keywords)
            while not ray.wait([pending], timeout=POLL_S)[0]:
                if meanwhile:
                    meanwhile()
            result, error, said = ray.get(pending)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as failure:
            # The actor may be alive, with an engine and a clock lock. Its watchdog undoes both once it is killed.
            ray.kill(self._actor)
            raise NodeLost(f"The node {self.node.address} was lost. {_cause(failure)}") from None
        if self._closing:  # We were stopping its engine, so its result means nothing.
            raise NodeLost(f"The node {self.node.address} was let go.")
        for line in said:
            self._say(f"{self.node.address}: {line}")
        if error:
            raise InputError(f"{self.node.address}: {error}") if isinstance(error, InputError) else error
        return result

    def close(self) -> None:
        import ray

        self._closing = True
        with suppress(ray.exceptions.RayError, PerwattError):
            ray.get(self._actor.call.remote("close", (), {}), timeout=CLOSING_S)
        ray.kill(self._actor)
