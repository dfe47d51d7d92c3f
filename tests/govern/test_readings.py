import random

import numpy as np
import pytest

from perwatt.engines.metrics import parse_metrics
from perwatt.govern.readings import Reader
from perwatt.govern.traffic import Traffic, histograms_of
from perwatt.pace.in_vllm import VllmLoop
from perwatt.pace.latency import LatencyCounts
from perwatt.pace.options import Options
from perwatt.watch.ledger import Scrape
from tests.govern.plant import Served
from tests.standins import vllm_loop


def read(reader, text, t_s, started="1"):
    return reader.read(Scrape(ranks=parse_metrics(text, t_s), started=started), text, gpu_busy=False)


def test_a_p95_from_the_fine_buckets_is_within_two_percent():
    draw, counts = random.Random(0), LatencyCounts()
    values = [draw.lognormvariate(-3, 0.5) for _ in range(2000)]
    for value in values:
        counts.first_token(value)
    histogram = histograms_of(counts.counts, counts.sums)["ttft"]
    assert histogram.quantile(0.95) == pytest.approx(np.percentile(values, 95), rel=0.02)
    assert histogram.mean == pytest.approx(np.mean(values))


def test_a_reading_has_what_was_served_since_the_last_and_nothing_from_before_a_restart(tmp_path):
    server, reader = Served(tmp_path / "control", rate=0), Reader(controlled=True)
    for _ in range(5):
        server._latency.last_token(0.1, 0.99, 100)
    assert read(reader, server.metrics(), 0).traffic == Traffic()
    server._latency.last_token(0.1, 0.99, 100)
    server._latency.last_token(0.1, 4.95, 100)
    reading = read(reader, server.metrics(), 2)
    tpot = reading.traffic.of("tpot")
    assert (reading.can_pace, reading.traffic.seconds, tpot.count, tpot.mean) == (True, 2, 2, pytest.approx(0.03))
    assert tpot.quantile(0.95) == pytest.approx(0.05, rel=0.03)
    assert read(reader, server.metrics(), 4).traffic.finished == 0
    assert read(reader, server.metrics(), 6, started="5").traffic == Traffic()


def test_without_the_plugin_a_request_counts_at_the_top_of_the_engines_own_bucket():
    def text(fast, slow):
        name = "vllm:time_to_first_token_seconds"
        buckets = {"0.1": fast, "0.25": fast + slow, "+Inf": fast + slow}
        lines = [f'{name}_bucket{{engine="0",le="{edge}"}} {count}' for edge, count in buckets.items()]
        totals = {"count": fast + slow, "sum": 0.05 * fast + 0.11 * slow}
        return "\n".join([*lines, *(f'{name}_{part}{{engine="0"}} {value}' for part, value in totals.items())])

    reader = Reader(controlled=True)
    read(reader, text(100, 0), 0)
    reading = read(reader, text(110, 10), 2)
    ttft = reading.traffic.of("ttft")
    assert (reading.can_pace, reading.traffic.coarse, ttft.count, ttft.mean) == (False, True, 20, pytest.approx(0.08))
    assert 0.24 < ttft.quantile(0.95) < 0.27


@pytest.mark.parametrize("overlap", [False, True])
def test_the_plugin_counts_what_a_client_would_measure(overlap, monkeypatch):
    requests = [vllm_loop.Request(0.01 * place, 20 + place, 25) for place in range(5)]
    engine = vllm_loop.Engine([*requests, vllm_loop.Request(60, 1)], overlap=overlap)
    monkeypatch.setattr(vllm_loop, "Options", lambda *given: Options(*given, control_path="control"))
    monkeypatch.setattr(VllmLoop, "age_s", lambda _, request: engine.now_s - request.arrives_s)
    latency = engine.run(0).loop.latency
    seen = histograms_of(latency.counts, latency.sums)
    assert seen["tpot"].total == pytest.approx(sum(request.tpot_s for request in requests), rel=0.02)
    assert seen["e2e"].total == pytest.approx(sum(each.times_s[-1] - each.arrives_s for each in requests), rel=0.02)
    assert seen["tokens"].total == 110
