import pytest

from perwatt.records.metric import ENERGY, THROUGHPUT, Metric


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("energy", ENERGY),
        ("throughput", THROUGHPUT),
        ("e2e_max", Metric("e2e", "max")),
        ("long_docs.tpot_p50", Metric("tpot", "p50", "long_docs")),
        ("chat@peak.ttft_p95", Metric("ttft", "p95", "chat", "peak")),
    ],
)
def test_a_name_gives_its_metric_and_back(name, metric):
    assert Metric.parse(name) == metric
    assert metric.name == name


def test_an_slo_key_takes_its_class():
    assert Metric.parse("ttft_p99", "chat") == Metric("ttft", "p99", "chat")
