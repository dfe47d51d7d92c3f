import heapq
import itertools
import json

import pytest

from perwatt import api
from perwatt.measure.sweep.loads import busiest, load_at
from perwatt.measure.sweep.run import sweep
from perwatt.records.errors import Outage
from perwatt.records.listener import Listener
from perwatt.records.run import RequestRecord, Run
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of
from perwatt.workload.arrivals import arrivals
from tests.standins.server import scripted
from tests.tune.scripted_rig import FACTS

SIMULATED = ["--simulate", "h100-sxm", "--model", "qwen3-8b", "--duration", "5s", "--warmup", "1s"]


class SlotsRig:
    """So many slots, each held for a fixed time, on a virtual clock: it serves `slots / hold_s` a second."""

    facts = FACTS

    def __init__(self, slots, hold_s):
        self.slots, self.hold_s, self.starts = slots, hold_s, 0

    def apply(self, settings):
        self.starts += 1

    def run(self, load, watch):
        end_s, free, records = load.duration_s, [0.0] * self.slots, []
        if streams := load.classes["main"].concurrency:
            times = (n * self.hold_s / min(streams, self.slots) for n in itertools.count())
        else:
            times = arrivals(load, "main")
        for at_s in itertools.takewhile(lambda at_s: at_s < end_s, times):
            first_s = max(at_s, free[0])
            heapq.heapreplace(free, last_s := first_s + self.hold_s)
            sent = {"class_name": "main", "scheduled_s": at_s, "sent_s": at_s, "ended_s": min(last_s, end_s)}
            if last_s <= end_s:
                tokens = {"output_tokens": 10, "window_tokens": 10, "first_token_s": first_s, "last_token_s": last_s}
                records.append(RequestRecord(**sent, **tokens, status="ok"))
            else:
                records.append(RequestRecord(**sent, status="unfinished", first_token_s=min(first_s, end_s)))
        return Run(load=load, window_start_s=0.0, window_end_s=end_s, requests=records)


def swept(rig, folder, rates=(), slo=None, **keys):
    study = study_of({"engine": {"command": "vllm serve m"}, "workload": {"main": {"slo": slo or {}}}, **keys})
    return sweep(study, rates, rig, folder, Listener())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("slots", "hold_s"), [(4, 0.2), (8, 0.5), (1, 0.1)])
def test_the_capacity_of_a_queue_is_found_within_a_tenth_on_one_start(slots, hold_s, seed, tmp_path):
    rig = SlotsRig(slots, hold_s)
    result = swept(rig, tmp_path, slo={"ttft_p95": "2s"}, seed=seed)
    capacity = result.capacity
    assert capacity.rate_per_s == pytest.approx(slots / hold_s, rel=0.1)
    assert capacity.low <= capacity.rate_per_s < capacity.high
    assert rig.starts == 1
    assert result.points[0].rate_per_s <= 0.13 * capacity.rate_per_s


def test_given_rates_are_measured_exactly_and_in_order(tmp_path):
    result = swept(SlotsRig(4, 0.2), tmp_path, [40, 2, 10], slo={"ttft_p95": "1s"}, peak_rate=35)
    assert [(p.rate_per_s, p.summary.requests.sent, p.meets_slo) for p in result.points] == [
        (2, 120, True),
        (10, 600, True),
        (40, 2400, False),
    ]
    assert (result.capacity.rate_per_s, result.capacity.high, result.replicas_needed) == (10, 40, 4)


@pytest.mark.parametrize("rates", [[1, 2], [50, 60]])
def test_a_capacity_that_the_rates_do_not_bracket_is_null(rates, tmp_path):
    result = swept(SlotsRig(4, 0.2), tmp_path, rates, slo={"ttft_p95": "1s"}, peak_rate=35)
    assert (result.capacity, result.replicas_needed) == (None, None)


def test_without_an_slo_capacity_is_where_the_queue_begins_to_grow(tmp_path):
    result = swept(SlotsRig(4, 0.2), tmp_path)
    assert {point.meets_slo for point in result.points} == {None}
    assert result.capacity.rate_per_s == pytest.approx(20, rel=0.1)


def test_classes_keep_their_shares_and_a_closed_loop_beside_them_stays():
    workload = {"chat": {"rate": 3}, "docs": {"rate": 1}, "batch": {"concurrency": 2}}
    load = load_at(busiest(study_of({"engine": {"url": "127.0.0.1:1"}, "workload": workload})), 8, None)
    counts = [sum(1 for _ in itertools.takewhile(lambda t: t < 60, arrivals(load, name))) for name in ("chat", "docs")]
    assert (counts, load.classes["batch"].concurrency) == ([360, 120], 2)


def test_replicas_are_counted_for_a_traces_burst_and_by_the_rank(tmp_path):
    quiet, burst = [n * 2.0 for n in range(1800)], [1800 + n / 150 for n in range(150 * 120)]
    rows = [f"{time_s:.3f},2000,8" for time_s in sorted(quiet + burst)]
    (tmp_path / "day.csv").write_text("\n".join(["timestamp,prompt_tokens,output_tokens", *rows]))
    engine = {"simulate": "h100-sxm:2", "command": "vllm serve Qwen/Qwen3-8B --data-parallel-size 2"}
    workload = {"main": {"trace": str(tmp_path / "day.csv"), "slo": {"ttft_p95": "500ms"}}}
    result = api.sweep({"engine": engine, "workload": workload, "duration": "10s"}, rates=[20, 120], out=tmp_path / "o")
    assert result.peak_rate_per_s == pytest.approx(150.5, abs=0.2)
    assert (result.replicas, result.capacity.rate_per_s, result.replicas_needed) == (2, 20, 16)
    assert api.load(tmp_path / "o") == result


def test_a_running_server_is_swept_and_the_document_has_its_kind(perwatt):
    with scripted(slots=2, ttft_s=0.1) as server:
        load = ["--output-tokens", "2", "--slo", "ttft_p95=1s", "--duration", "3s", "--warmup", "0"]
        done = perwatt("sweep", "--url", server.url, *load, "--rates", "2,80", "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, document["kind"], document["simulated"]) == (0, "sweep", False)
    assert [point["meets_slo"] for point in document["points"]] == [True, False]


def test_two_curves_are_laid_over_each_other(perwatt, tmp_path):
    for out, more in (("a", []), ("b", ["--set", "gpu.clock=1200"])):
        shown = perwatt("sweep", *SIMULATED, "--rates", "2,8", "--out", out, *more).stdout
        assert "simulated" in shown and "Capacity: at least 8 requests/s" in shown
    shown = perwatt("report", "a", "b", "--html", "both.html").stdout
    assert "gpu.clock=1200" in shown and "B per token" in shown
    assert (tmp_path / "both.html").read_text().count("data-chart=") == 4
    document = json.loads(perwatt("report", "a", "b", "--json").stdout)
    joules = [document[side]["points"][0]["summary"]["energy"]["joules"] for side in "ab"]
    assert joules[1] < joules[0]
    perwatt("bench", *SIMULATED, "--out", "c")
    assert "Only a is a sweep" in perwatt("report", "a", "c").stderr


@pytest.mark.parametrize(
    ("rates", "cause"),
    [("1,x", 'not "x"'), ("0", "above 0"), ("", "number"), ("1," * 51, "limit of 50"), ("900000", "above the limit")],
)
def test_bad_rates_are_refused_before_anything_starts(rates, cause, tmp_path):
    with pytest.raises(api.Error, match=cause):
        api.sweep({"engine": {"command": "vllm serve m"}}, rates=rates, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def breaking(monkeypatch):
    """Makes the simulated rig raise errors, by the number of its run. Returns the loads of the runs that it began."""

    def install(errors):
        loads = []

        def run(rig, load, watch=None):
            loads.append(load)
            if error := errors.get(len(loads)):
                raise error
            return simulate(rig, load, watch)

        monkeypatch.setattr(SimulatedRig, "run", run)
        return loads

    simulate = SimulatedRig.run
    return install


SMALL = {
    "engine": {"simulate": "l4", "command": "vllm serve Qwen/Qwen3-4B --max-model-len 4096 --max-num-seqs 4"},
    "workload": {"main": {"output_tokens": 20}},
    "duration": "20s",
}


@pytest.mark.parametrize("rates", [(), (1, 2, 4, 16)])
def test_a_sweep_that_was_stopped_keeps_its_points_and_resumes(rates, breaking, tmp_path):
    all_runs = breaking({})
    whole = api.sweep(SMALL, rates=rates, out=tmp_path / "whole")
    breaking({4: KeyboardInterrupt()})
    with pytest.raises(KeyboardInterrupt):
        api.sweep(SMALL, rates=rates, out=tmp_path / "o")
    stopped = api.load(tmp_path / "o")
    assert len(stopped.points) == (3 if rates else 2) and "stopped early" in stopped.notes[0]
    with pytest.raises(api.Error, match="differs in seed"):
        api.sweep(SMALL | {"seed": 1}, rates=rates, out=tmp_path / "o")
    with pytest.raises(api.Error, match="no study to resume"):
        api.tune(SMALL, out=tmp_path / "o")
    later_runs = breaking({})
    assert api.sweep(SMALL, rates=rates, out=tmp_path / "o") == whole
    assert later_runs == all_runs[3:]
    with pytest.raises(api.Error, match="nothing is overwritten"):
        api.sweep(SMALL, rates=rates, out=tmp_path / "o")


def test_a_run_that_met_an_outage_is_repeated(breaking, tmp_path):
    loads = breaking({2: Outage("can't connect")})
    assert len(api.sweep(SMALL, rates=[1, 2, 4], out=tmp_path).points) == 3
    assert loads[1] == loads[2]
