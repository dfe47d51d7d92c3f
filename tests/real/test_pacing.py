"""`perwatt pace` on real vLLM. benchmarks/pacing.py has the figures that need a quiet machine."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from perwatt.analysis.summary import summarize
from perwatt.client.driver import run_load
from perwatt.client.metrics import scrape
from perwatt.client.once import generate
from perwatt.client.server import probe
from perwatt.records.load import Load, RequestClass
from tests.real.conftest import running

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]
PACE_S = 0.8  # several times a step, even on a busy machine


@pytest.fixture(scope="module")
def paced_url(vllm_command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paced")
    pace = [f"XDG_DATA_HOME={folder}", sys.executable, "-m", "perwatt", "pace", f"{PACE_S}s", "--"]
    with running([*pace, *vllm_command], folder) as url:
        yield url


def measure(url, tokens, **fields):
    kind = RequestClass(concurrency=1, prompt_tokens=16, output_tokens=tokens, fields=fields)
    return summarize(run_load(probe(url), Load(classes={"main": kind}, requests=1, warmup_s=0)))


def test_a_stream_keeps_the_servers_pace_and_metrics_show_it(paced_url):
    summary = measure(paced_url, 12)
    assert summary.tpot_s.p50 == pytest.approx(PACE_S, rel=0.05)
    assert summary.ttft_s.p50 < 4 * PACE_S
    assert scrape(paced_url)["0"].pace_s == PACE_S


def test_a_request_at_full_speed_is_not_held_by_a_paced_one_which_then_never_falls_silent(paced_url):
    with ThreadPoolExecutor() as pool:
        paced = pool.submit(measure, paced_url, 24)
        hurried = measure(paced_url, 16, vllm_xargs={"perwatt_pace_ms": 0})
    assert hurried.tpot_s.p50 < PACE_S / 2
    assert PACE_S < paced.result().itl_s.max < 2.5 * PACE_S  # its lead of 16 tokens would be worth 10 s


def test_the_greedy_text_is_that_of_a_server_without_the_file(paced_url, vllm_url):
    asked = [[{"role": "user", "content": "Name three rivers."}]]
    fields = {"max_tokens": 10, "vllm_xargs": {"perwatt_pace_ms": 400}}
    paced, own = (generate(probe(url), asked, fields, timeout_s=120) for url in (paced_url, vllm_url))
    assert paced == own != [""]
