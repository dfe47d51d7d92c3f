"""`perwatt pace` on real vLLM. benchmarks/pacing.py has the figures that need a quiet machine."""

import sys
import time

import pytest

from perwatt.analysis.summary import summarize
from perwatt.client.driver import run_load
from perwatt.client.metrics import scrape
from perwatt.client.once import generate
from perwatt.client.server import probe
from perwatt.pace.rule import PROMPT_MEMORY_S
from perwatt.records.load import Load, RequestClass
from tests.real.installed import running

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]
PACE_S = 0.8  # several times a step, even on a busy machine


@pytest.fixture(scope="module")
def server(vllm_command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paced")
    pace = [f"XDG_DATA_HOME={folder}", sys.executable, "-m", "perwatt", "pace", f"{PACE_S}s", "--"]
    with running([*pace, *vllm_command], folder) as url:
        server = probe(url)
        # The client's first run sizes its prompts with long ones, after which the server counts as busy for a while.
        measure(server, main=one_request(2))
        time.sleep(2 * PROMPT_MEMORY_S)
        yield server


def one_request(tokens, **fields):
    return RequestClass(concurrency=1, requests=1, prompt_tokens=16, output_tokens=tokens, fields=fields)


def measure(server, **classes):
    return summarize(run_load(server, Load(classes=classes, warmup_s=0))).classes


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
