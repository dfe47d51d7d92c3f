import json

import pytest

from perwatt.analysis.summary import pool, summarize
from perwatt.client.outcome import Ledger, outcome_of
from perwatt.client.reply import Reply, Window
from perwatt.client.server import Scale
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import Run
from perwatt.workload.request import Request

CHUNK = f"data: {json.dumps({'choices': [{'text': 'a'}]})}\n\n".encode()


def run_of(times_s):
    reply, ledger = Reply(Window(1, 100)), Ledger()
    for at_s in times_s:
        reply.feed(CHUNK, at_s)
    request = Request(class_name="main", conversation=0, scheduled_s=0, prompt_tokens=5, output_tokens=len(times_s))
    ledger.add(outcome_of(request, reply, Scale(), 0, times_s[-1]))
    load = Load(classes={"main": RequestClass()})
    return Run(load=load, window_start_s=1, window_end_s=100, requests=ledger.records, chunk_gaps=ledger.chunk_gaps)


def test_one_long_silence_shows_in_the_gaps_though_the_median_hides_it():
    steady = [2 + 0.025 * chunk for chunk in range(50)]
    gaps = summarize(run_of([*steady, steady[-1] + 4])).classes["main"].itl_s
    assert (gaps.p50, gaps.p95, gaps.p99, gaps.max) == (0.025, 0.025, 4, 4)
    assert gaps.mean == pytest.approx((49 * 0.025 + 4) / 50)


def test_gaps_that_end_outside_the_window_do_not_count_and_runs_pool():
    assert summarize(run_of([0, 0.9])).itl_s.max is None
    assert pool([run_of([0, 0.9, 1.1, 200]), run_of([2, 2.4])]).itl_s.mean == pytest.approx(0.3)
