import pytest

from perwatt import api
from perwatt.analysis.summary import summarize
from perwatt.records.metric import ENERGY
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of
from perwatt.tune.catalogue.choose_knobs import choose_knobs

SWITCH = "env.CUDA_DISABLE_PERF_BOOST"


def study(rate):
    main = {"rate": rate, "arrivals": "constant", "output_tokens": 16}
    engine = {"simulate": "h100-sxm", "model": "qwen3-8b"}
    return study_of({"engine": engine, "workload": {"main": main}, "duration": "100s", "warmup": "20s"})


def measured(rate, settings):
    (rig := SimulatedRig(study(rate))).apply(settings)
    return summarize(rig.run(study(rate).load))


def test_the_idle_switch_saves_after_two_seconds_of_rest_and_the_next_request_pays():
    before, after = measured(0.1, {}), measured(0.1, {SWITCH: 1})
    assert after.ttft_s.p50 - before.ttft_s.p50 == pytest.approx(0.137, abs=0.002)
    parked_share = (10 - 2 - 0.137 - before.e2e_s.p50) / 10
    assert before.energy.mean_power_w - after.energy.mean_power_w == pytest.approx((115 - 73) * parked_share, rel=0.01)


@pytest.mark.parametrize(("rate", "beside"), [(1, {}), (0.1, {"gpu.clock": 1500})])
def test_it_does_nothing_under_steady_traffic_or_a_locked_clock(rate, beside):
    before, after = measured(rate, beside), measured(rate, beside | {SWITCH: 1})
    assert (after.ttft_s.max, after.energy.joules) == pytest.approx((before.ttft_s.max, before.energy.joules))


@pytest.mark.parametrize(("rate", "is_tried"), [(0.1, True), (2, False)])
def test_tune_tries_it_only_where_the_gpu_rests(rate, is_tried):
    plan = choose_knobs(study(rate), SimulatedRig(study(rate)).facts, ENERGY)
    assert (SWITCH in [proposal.knob for proposal in plan.knobs]) == is_tried


@pytest.mark.slow
def test_on_a_day_with_empty_hours_tune_proves_the_switch_and_names_its_cost(tmp_path):
    times = [t_s for t_s in range(7200) if t_s % 2400 < 400 or t_s > 7100]
    (trace := tmp_path / "day.csv").write_text("timestamp,input_tokens,output_tokens\n")
    trace.write_text(trace.read_text() + "".join(f"{t_s},200,20\n" for t_s in times))
    workload = {"main": {"trace": str(trace), "slo": {"ttft_p95": "1s", "e2e_p95": "5s"}}}
    engine = {"simulate": "h100-sxm", "model": "qwen3-8b"}
    result = api.tune({"engine": engine, "workload": workload, "knobs": {SWITCH: [1]}}, out=tmp_path / "out")
    assert (result.verdict, result.best.settings) == ("improved", {SWITCH: 1})
    assert result.levels[0].best.energy.mean_power_w == pytest.approx(73, abs=1)
    assert "idle-switch" in [note.code for note in result.note_details]
