"""How the engines' metrics and the labels of their targets are spelled by the usual Helm charts and collectors."""

from collections.abc import Iterable, Sequence

from perwatt.audit.series import Labels
from perwatt.engines.sglang import LIVE_TOKENS, SGLANG
from perwatt.engines.vllm import VLLM
from perwatt.workload.length_counters import HISTOGRAMS

AUDITED_ENGINES = (VLLM, SGLANG)

# Each fact's labels, the likeliest first. Prometheus puts `exported_` before a label that the target has too.
MODEL = ("model_name", "model")
CLUSTER = ("cluster", "k8s_cluster_name")
NAMESPACE = ("exported_namespace", "namespace", "kubernetes_namespace", "k8s_namespace_name", "pod_namespace")
POD = ("exported_pod", "pod", "kubernetes_pod_name", "k8s_pod_name", "pod_name")
HOST = ("Hostname", "hostname", "node", "kubernetes_node", "k8s_node_name", "nodename", "node_name", "host")
ADDRESS = ("ReplicaId", "exported_instance", "instance")  # Ray Serve's replicas share their node's address.
RANK = ("engine", "dp_rank")
UUID = ("UUID", "uuid")
# Series that differ in these are one replica seen twice: by two jobs, or by a pair of Prometheus servers.
SCRAPER = ("job", "service", "endpoint", "prometheus", "prometheus_replica", "replica")

OF_MODEL = (*MODEL, *CLUSTER, *NAMESPACE)
OF_RANK = (*OF_MODEL, *POD, *HOST, *ADDRESS, *SCRAPER, *RANK)

_OTHER_METRICS = {
    "vllm:spec_decode_num_drafts_total": "drafts",
    "sglang:inter_token_latency_seconds_count": "timed_tokens",
    "vllm:cache_config_info": "cache_config",
    "vllm:time_to_first_token_seconds_bucket": "ttft_buckets",
    "sglang:time_to_first_token_seconds_bucket": "ttft_buckets",
    **{
        f"{engine}:e2e_request_latency_seconds_{part}": field
        for engine in ("vllm", "sglang")
        for part, field in (("sum", "e2e_total_s"), ("count", "e2e_count"))
    },
    "vllm:e2e_request_latency_seconds_bucket": "e2e_buckets",
    "sglang:e2e_request_latency_seconds_bucket": "e2e_buckets",
    **{f"{name}_bucket": f"{side}_buckets" for name, side in HISTOGRAMS.items()},
}
_FIELDS = {name: field for spec in AUDITED_ENGINES for name, field in spec.metrics.items() if name != LIVE_TOKENS}
_FIELDS |= _OTHER_METRICS


def metrics_for(field: str, present: set[str], engine: str = "") -> list[str]:
    """The names of a field that a source has. Collectors turn the colon into `_`, and Ray Serve adds `ray_`."""
    usual = [name for name, own in _FIELDS.items() if own == field and name.startswith(engine)]
    spellings = (prefix + each for name in usual for each in (name, name.replace(":", "_")) for prefix in ("", "ray_"))
    return [name for name in spellings if name in present]


def label(labels: Labels, spellings: Sequence[str]) -> str:
    return next((labels[name] for name in spellings if labels.get(name)), "")


def hosts_in(labels: Labels) -> set[str]:
    """Every name that the labels give to the host, without its port."""
    names: Iterable[str] = (*(labels.get(name, "") for name in HOST), label(labels, ADDRESS[1:]))
    plain = (name.rpartition(":")[0] if name.rpartition(":")[2].isdecimal() else name for name in names)
    return {name.lower() for name in plain if name}
