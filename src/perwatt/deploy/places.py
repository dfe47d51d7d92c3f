"""Where a deployment's parts go: ports, GPUs and files."""

from collections import Counter

from perwatt.deploy.deployment import Deployment
from perwatt.engines.address import LOOPBACK, engine_port
from perwatt.router.config import router_yaml


def inner_port(deployment: Deployment) -> int:
    """The engine's own, which a container may publish as another."""
    return engine_port(deployment.replicas[0]) or deployment.replicas[0].spec.port


def public_port(deployment: Deployment) -> int:
    return deployment.port or deployment.replicas[0].spec.port


def replica_ports(deployment: Deployment) -> range:
    """On one host, behind a router that takes the public port."""
    return range(public_port(deployment) + 1, public_port(deployment) + 1 + len(deployment.replicas))


def router_file(deployment: Deployment) -> str:
    """The text of `router.yaml`, for replicas on one host."""
    backends = [f"http://{LOOPBACK}:{port}" for port in replica_ports(deployment)]
    return router_yaml(deployment.router or {}, backends, deployment.host, public_port(deployment), deployment.engine)


def gpu_ids(deployment: Deployment) -> list[tuple[str, ...]]:
    """Each replica's GPUs, where the layout chose them."""
    if len(deployment.replicas) == 1 or not deployment.gpus:
        return [() for _ in deployment.replicas]
    named = (
        one.docker.devices(None) if one.docker else one.variables["CUDA_VISIBLE_DEVICES"].split(",")
        for one in deployment.replicas
    )
    return [tuple(gpus) for gpus in named]


def shares_gpus(deployment: Deployment) -> bool:
    return any(count > 1 for count in Counter(gpu for gpus in gpu_ids(deployment) for gpu in gpus).values())
