"""`perwatt pace` on real vLLM. benchmarks/pacing.py has the figures that need a quiet machine."""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from perwatt.client.metrics import scrape
from perwatt.client.once import generate
from perwatt.client.server import probe
from perwatt.engines.metrics import parse_metrics
from perwatt.govern.readings import Reader
from perwatt.govern.traffic import Traffic
from perwatt.pace.rule import PROMPT_MEMORY_S
from perwatt.records.load import RequestClass
from perwatt.watch.ledger import Scrape
from tests.govern.running import governing
from tests.real.installed import running
from tests.real.streams import measure, one_request
from tests.waiting import wait_until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]
PACE_S = 0.8  # several times a step, even on a busy machine
ADMITTED = 8
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    return tmp_path_factory.mktemp("paced") / "control.json"


@pytest.fixture(scope="module")
def server(vllm_command, control):
    folder = control.parent
    pace = [
        f"XDG_DATA_HOME={folder}",
        sys.executable,
        "-m",
        "perwatt",
        "pace",
        f"{PACE_S}s",
        f"--control={control}",
        "--",
    ]
    with running([*pace, *vllm_command, "--max-num-queued-reqs", str(ADMITTED)], folder) as url:
        server = probe(url)
        # The client's first run sizes its prompts with long ones, after which the server counts as busy for a while.
        measure(server, main=one_request(2))
        time.sleep(2 * PROMPT_MEMORY_S)
        yield server


def test_a_stream_keeps_the_servers_pace_and_metrics_show_it(server):
    assert measure(server, main=one_request(12))["main"].tpot_s.p50 == pytest.approx(PACE_S, rel=0.05)
    assert scrape(server.url)["0"].pace_s == PACE_S


def test_a_request_at_full_speed_is_not_held_by_a_paced_one_which_then_never_falls_silent(server):
    classes = measure(server, paced=one_request(22), hurried=one_request(16, vllm_xargs={"perwatt_pace_ms": 0}))
    assert classes["hurried"].tpot_s.p50 < PACE_S / 2
    assert PACE_S < classes["paced"].itl_s.max < 2.5 * PACE_S  # its lead of 16 tokens would be worth 10 s


def test_the_greedy_text_is_that_of_a_server_without_the_file(server, vllm_url):
    asked = [[{"role": "user", "content": "Name three rivers."}]]
    fields = {"max_tokens": 10, "vllm_xargs": {"perwatt_pace_ms": 400}}
    paced, own = (generate(each, asked, fields, timeout_s=120) for each in (server, probe(vllm_url)))
    assert paced == own != [""]


def test_a_request_that_offers_tools_is_not_slowed_and_metrics_say_so(server):
    with_tools = one_request(8, tools=[TOOL], tool_choice="none")
    assert measure(server, main=with_tools)["main"].tpot_s.p50 < PACE_S / 2
    wait_until(lambda: "tool-request" in (scrape(server.url)["0"].pace_off_s or ()))


def test_the_control_file_sets_the_pace_and_a_broken_one_gives_the_servers_own(server, control):
    control.write_text(json.dumps({"tpot_ms": 1000, "expires": time.time() + 600}))
    wait_until(lambda: scrape(server.url)["0"].pace_s == 1)
    assert measure(server, main=one_request(9))["main"].tpot_s.p50 == pytest.approx(1, rel=0.1)
    control.write_text('{"tpot_ms": 1000, "exp')
    wait_until(lambda: scrape(server.url)["0"].pace_s == PACE_S)


def test_a_governor_holds_streams_at_its_slo_and_reads_the_latency_that_a_client_sees(server, control, tmp_path):
    control.unlink(missing_ok=True)
    flags = ("--url", server.url, "--control", control, "--holdout", "0", "--block", "3s", "--gpus", "none")
    with governing(tmp_path, *flags, "--slo", "tpot_p95=1s") as governor:
        wait_until(lambda: scrape(server.url)["0"].pace_s == 0.95)
        reader = Reader(controlled=True)
        served_since(reader, server)
        seen = measure(server, main=one_request(7))["main"]
        traffic = Traffic()
        wait_until(lambda: traffic.add(served_since(reader, server).traffic) or traffic.finished)
        governor.process.terminate()
        assert governor.process.wait() == 0
    assert seen.tpot_s.p50 == pytest.approx(0.95, rel=0.1)
    assert traffic.of("tpot").mean == pytest.approx(seen.tpot_s.p50, rel=0.05)
    assert 0 < traffic.of("ttft").mean < seen.ttft_s.p50 + 0.05
    wait_until(lambda: scrape(server.url)["0"].pace_s == PACE_S)


def served_since(reader, server):
    with urllib.request.urlopen(f"{server.url}/metrics", timeout=30) as reply:
        text = reply.read().decode()
    return reader.read(Scrape(ranks=parse_metrics(text, time.monotonic())), text, gpu_busy=False)


def test_steady_arrivals_and_a_burst_of_half_the_admission_limit_are_all_served(server):
    """At the pace, each reply would take 9.6 s, and the steady ones alone would pass the limit."""
    step_s = measure(server, main=one_request(6, vllm_xargs={"perwatt_pace_ms": 0}))["main"].tpot_s.p50
    lengths = {"prompt_tokens": 16, "output_tokens": 12}
    steady = RequestClass(rate=min(1, 1 / (16 * step_s)), arrivals="constant", requests=12, **lengths)
    with ThreadPoolExecutor() as pool:
        background = pool.submit(measure, server, main=steady)
        time.sleep(6 / steady.rate)
        burst = measure(server, main=RequestClass(concurrency=ADMITTED // 2, requests=ADMITTED // 2, **lengths))
        counts = [each["main"].requests for each in (background.result(), burst)]
    assert [(each.ok, each.failed) for each in counts] == [(12, 0), (ADMITTED // 2, 0)]
    assert scrape(server.url)["0"].pace_off_s["admission-limit"] > 0
