"""Pacing inside real, unmodified SGLang."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from perwatt.client.metrics import scrape
from perwatt.client.server import probe
from perwatt.engines.command import parse_command
from perwatt.engines.pacing import with_pace
from perwatt.host.files import write_file
from perwatt.pace import file
from perwatt.pace.rule import PROMPT_MEMORY_S
from tests.real.installed import running
from tests.real.logprobs import check_going_on_from_token_ids
from tests.real.streams import measure, one_request
from tests.waiting import wait_until

pytestmark = [pytest.mark.engines, pytest.mark.isolated]
PACE_S = 1.0
FAULT_ON_REQUEST = """
_wish_of = SglangLoop.wish_of
SglangLoop.wish_of = lambda loop, request: 1 / 0 if "fault" in (wish := _wish_of(loop, request)).fields else wish
"""


@pytest.fixture(scope="module")
def server(sglang_command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paced")
    for name, text in file.plugin_files().items():
        write_file(folder / name, text + FAULT_ON_REQUEST * (name == file.NAME))
    with running(with_pace(parse_command(sglang_command), PACE_S, str(folder)).line, folder) as url:
        server = probe(url)
        measure(server, main=one_request(2))
        time.sleep(2 * PROMPT_MEMORY_S)  # The client's first run sizes its prompts with long ones.
        yield server


def test_a_stream_keeps_the_servers_pace_and_metrics_show_it(server):
    assert measure(server, main=one_request(9))["main"].tpot_s.p50 == pytest.approx(PACE_S, rel=0.1)
    sample = scrape(server.url)["0"]
    assert (sample.pace_s, sample.pace_obstacle) == (PACE_S, None)
    assert sample.pace_paused_s > sample.pace_stepping_s > 0


def test_an_arrival_ends_a_pause(server):
    """Five arrivals that each waited for a pause to end would have a mean TTFT of over half the pace."""
    alone_s = min(measure(server, main=one_request(1))["main"].ttft_s.p50 for _ in range(2))
    with ThreadPoolExecutor() as pool:
        paced = pool.submit(measure, server, main=one_request(12))
        time.sleep(2 * PACE_S)
        beside_s = [measure(server, main=one_request(1))["main"].ttft_s.p50 for _ in range(5)]
        assert paced.result()["main"].requests.ok == 1
    assert sorted(beside_s)[2] < 2 * alone_s + 0.1


def test_a_request_can_ask_for_full_speed(server):
    hurried = one_request(8, custom_params={"perwatt_pace_ms": 0})
    assert measure(server, main=hurried)["main"].tpot_s.p50 < PACE_S / 2
    wait_until(lambda: "unpaced-request" in (scrape(server.url)["0"].pace_off_s or ()))


def test_a_fault_in_pacing_fails_no_request_and_is_reported(server):
    classes = measure(server, other=one_request(8), faulty=one_request(8, custom_params={"fault": 1}))
    assert [(each.requests.ok, each.output_tokens) for each in classes.values()] == [(1, 8), (1, 8)]
    assert measure(server, main=one_request(6))["main"].tpot_s.p50 < PACE_S / 2
    assert scrape(server.url)["0"].pace_obstacle == "fault"


def test_a_paced_server_gives_the_logprobs_that_the_gate_needs(server):
    check_going_on_from_token_ids(server, within=0.2)
