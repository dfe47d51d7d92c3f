"""Levels of load, headroom and the bill, on a rig whose figures follow from the rate by arithmetic."""

import pytest
from msgspec.structs import replace

from perwatt import api
from perwatt.records.load import RequestClass
from perwatt.report.charts import day
from perwatt.report.tune_answer import show_tune
from perwatt.workload.scale import rate_of
from tests.standins.server import scripted
from tests.tune.scripted_rig import ScriptedRig, study_of, tune

CLOCK = "gpu.clock"
CAPACITY = {None: 40, 1500: 20, 1200: 8}  # requests a second, by clock
WATTS = {None: 30, 1500: 24, 1200: 15}  # for each request a second, above 100 W
SLO = {"ttft_p95": 1.0}


class Rig(ScriptedRig):
    def __init__(self, slow=lambda settings, rate: False):
        super().__init__(self._truth, requests=3)
        self.rate, self.rates, self.slow = 0, [], slow

    def _truth(self, settings):
        clock, tokens = settings.get(CLOCK), 100 * self.rate or 1e-9
        ttft = 1.5 if self.rate > CAPACITY[clock] or self.slow(settings, self.rate) else 0.2
        return {"ttft": ttft, "throughput": tokens, "energy": (100 + WATTS[clock] * self.rate) / tokens}

    def run(self, load, watch=None):
        self.rate = rate_of(load)
        self.rates.append(round(self.rate))
        self.requests = 3 if self.rate else 0
        return super().run(load, watch)


def write_day(path, minutes_at):
    lines, start_s = ["timestamp,prompt_tokens,output_tokens"], 0
    for rate, minutes in minutes_at:
        lines += [f"{start_s + row / rate},100,100" for row in range(rate * minutes * 60)]
        start_s += 60 * minutes
    path.write_text("\n".join([*lines, f"{start_s - 0.001},100,100"]))
    return str(path)


@pytest.fixture(scope="module")
def day_study(tmp_path_factory):
    trace = write_day(tmp_path_factory.mktemp("day") / "day.csv", [(1, 20), (0, 10), (4, 16), (12, 4)])
    workload = {"main": RequestClass(trace=trace, slo=SLO | {"tpot_p95": 1.0, "e2e_p95": None})}
    return study_of({CLOCK: [1500, 1200]}, workload=workload, price_per_kwh=0.5, price_per_gpu_hour=2.0)


@pytest.fixture(scope="module")
def tuned(day_study, tmp_path_factory):
    rig = Rig()
    return tune(day_study, rig, tmp_path_factory.mktemp("out")), rig


def steady_study(rate, **fields):
    return study_of({CLOCK: [1500, 1200]}, workload={"main": RequestClass(rate=rate, slo=SLO)}, **fields)


def test_a_setting_that_fails_only_at_the_peak_is_not_the_recipe(tuned):
    result, _ = tuned
    assert (result.verdict, result.best.settings) == ("improved", {CLOCK: 1500})
    assert "at the level peak" in next(trial for trial in result.trials if trial.settings == {CLOCK: 1200}).reason
    assert list(result.best.summary.classes) == ["main"]


def test_the_gain_and_the_bill_are_weighted_by_time_and_idle_hours_count(tuned):
    result, _ = tuned
    assert [(level.name, round(level.rate_per_s), level.share_of_time) for level in result.levels] == [
        ("idle", 0, 0.2),
        ("low", 1, 0.4),
        ("high", 4, 0.32),
        ("peak", 12, 0.08),
    ]
    mean_rate = 0.4 + 4 * 0.32 + 12 * 0.08
    before, after = ((100 + watts * mean_rate) * 0.024 for watts in (30, 24))
    assert result.gain.estimate == pytest.approx(1 - after / before, rel=0.01)
    bill = result.per_day
    assert (bill.baseline_kwh, bill.best_kwh) == pytest.approx((before, after), rel=0.01)
    assert bill.best_cost == pytest.approx(0.5 * bill.best_kwh + 48)


def test_it_searches_on_few_levels_and_proves_on_all(tuned):
    _, rig = tuned
    played = list(zip(rig.runs, rig.rates, strict=True))
    assert {rate for (settings, _, _), rate in played if settings == {CLOCK: 1200}} == {4, 12}
    assert {rate for (settings, seed, _), rate in played if seed and settings} == {0, 1, 4, 12}
    assert rig.clock_s <= 7200


def test_the_capacity_that_was_given_up_is_found(tuned):
    result, _ = tuned
    assert 40 / 1.15 <= result.capacity.baseline_per_s <= 40 and 20 / 1.15 <= result.capacity.best_per_s <= 20
    assert [level.replicas for level in result.levels] == [1, 1, 1, 1]
    assert "no-headroom" not in [finding.code for finding in result.findings]


def test_the_terminal_and_the_chart_show_the_levels(tuned, capsys):
    result, _ = tuned
    show_tune(result)
    assert "460 -> 388" in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("peak"))
    bars = {bar["name"]: bar for bar in day(result)["data"]}
    assert bars["peak"]["x"] == pytest.approx([46, 47, 48, 49], abs=0.01) and len(bars["low"]["x"]) == 20


def test_a_limit_that_breaks_at_a_level_outside_the_search_fails_the_proof(day_study, tmp_path):
    result = tune(day_study, Rig(lambda settings, rate: settings and 0 < rate < 2), tmp_path)
    assert result.verdict == "no-change" and "at the level low" in result.trials[1].reason
    assert result.per_day.best_kwh == result.per_day.baseline_kwh


def test_where_the_baseline_stands_each_level_still_gets_its_replicas(day_study, tmp_path):
    rig = Rig(lambda settings, rate: rate > 16)
    rig.facts = replace(rig.facts, flags={"data-parallel-size": "4"}, permitted=())
    result = tune(replace(day_study, knobs={}), rig, tmp_path)
    # Each of the four takes 4 requests a second, of which a fifth is kept free.
    assert (result.verdict, [level.replicas for level in result.levels]) == ("no-change", [1, 1, 2, 4])


def test_a_day_resumes_to_the_same_result(day_study, tuned, tmp_path):
    first = Rig()

    def interrupt():
        if len(first.runs) == 13:
            raise KeyboardInterrupt

    first.before_run = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune(day_study, first, tmp_path)
    assert tune(day_study, Rig(), tmp_path).per_day == tuned[0].per_day


def test_a_recipe_without_headroom_is_only_an_offer_and_the_next_best_wins(tmp_path):
    tight = tune(steady_study(7), Rig(), tmp_path / "tight")  # At 1200 MHz it takes 8 requests/s, and not 8.75.
    assert (tight.verdict, tight.best.settings) == ("improved", {CLOCK: 1500})
    assert "no-headroom" not in [finding.code for finding in tight.findings]
    (offer,) = tight.offers
    assert (offer.settings, offer.flag) == ({CLOCK: 1200}, "--headroom 0%")
    assert offer.gain == pytest.approx(1 - 205 / 310) and "8.75 requests/s" in offer.text
    assert tune(steady_study(7, headroom=0), Rig(), tmp_path / "taken").best.settings == {CLOCK: 1200}


def test_where_the_baseline_has_no_headroom_either_the_recipe_wins_with_a_problem(tmp_path, capsys):
    result = tune(steady_study(7), Rig(lambda settings, rate: rate > 8), tmp_path)
    assert result.best.settings == {CLOCK: 1200}
    show_tune(result)
    assert "problem: no-headroom" in capsys.readouterr().out
    assert "no-headroom" in (tmp_path / "recipe/README.md").read_text()


def test_an_offer_gives_the_days_gain_and_loosens_only_the_class_that_needs_it(day_study, tmp_path):
    (kind,) = day_study.workload.values()
    half = replace(kind, trace=write_day(tmp_path / "half.csv", [(1, 10), (0, 30), (6, 10)]))
    study = replace(day_study, workload={"chat": replace(half, slo=half.slo | {"ttft_p95": 2.0}), "agent": half})
    result = tune(replace(study, knobs={CLOCK: [1200]}), Rig(), tmp_path / "out")
    (offer,) = result.offers
    assert offer.slo == "agent.ttft_p95=1.9s"
    mean_rate = 0.2 * 2 + 0.2 * 12
    assert offer.gain == pytest.approx(1 - (100 + 15 * mean_rate) / (100 + 30 * mean_rate), abs=0.04)


def test_a_day_that_is_mostly_idle_says_so_first(day_study, tmp_path, capsys):
    (kind,) = day_study.workload.values()
    quiet = replace(kind, trace=write_day(tmp_path / "quiet.csv", [(1, 10), (0, 30), (2, 10)]))
    show_tune(tune(replace(day_study, workload={"main": quiet}), Rig(), tmp_path / "out"))
    assert capsys.readouterr().out.splitlines()[1].startswith("Idle draw is 85% of this day's energy")  # 100 of 118 W


def test_a_peak_rate_adds_a_level(tmp_path):
    roomy = tune(steady_study(7, peak_rate=14), Rig(), tmp_path / "roomy")
    assert roomy.best.settings == {CLOCK: 1500} and roomy.gain.estimate == pytest.approx(1 - 268 / 310)
    assert [(level.name, level.share_of_time) for level in roomy.levels] == [("usual", 1), ("peak", 0)]


def test_a_server_at_other_work_is_not_driven_into_overload(tmp_path):
    rig = Rig()
    result = tune(steady_study(4, allow_live=True), rig, tmp_path)
    assert max(rig.rates) == 5 and result.capacity is None and "held at 5.00" in result.notes[-1]


def test_a_closed_loop_has_no_bill(tmp_path):
    assert tune(study_of({}), ScriptedRig(dict, facts=replace(Rig().facts, permitted=())), tmp_path).per_day is None


def test_idle_replicas_are_set_free_and_the_loss_of_redundancy_is_said(tmp_path):
    slo = {"ttft_p95": "1s", "tpot_p95": "50ms", "e2e_p95": "none"}
    engine = {"simulate": "h100-sxm:4", "command": "vllm serve Qwen/Qwen3-8B --data-parallel-size 4"}
    workload = {"main": {"rate": 6, "prompt_tokens": 1000, "output_tokens": 200, "slo": slo}}
    given = {
        "gpu_control": False,
        "duration": "10s",
        "budget": "10m",
        "knobs": {"engine.data-parallel-size": [1]},
        "price_per_gpu_hour": 1,
    }
    result = api.tune({"engine": engine, "workload": workload} | given, out=tmp_path)
    assert result.gain.estimate >= 0.55 and [gpu.index for gpu in result.freed_gpus] == [1, 2, 3]
    assert "redundancy is lost" in result.notes[0] and len(result.best.summary.gpus) == 4
    assert (result.per_day.baseline_cost, result.per_day.best_cost) == (96, 24)
    page = (tmp_path / "report.html").read_text()
    assert page.index("3 of 4 set free") < page.index("GPU rent 96.0 → 24.0") < page.index("vllm serve")


def test_the_real_client_plays_every_level_even_an_idle_one(tmp_path):
    rows = [*(row / 20 for row in range(20)), *(3 + row / 60 for row in range(60))]
    (trace := tmp_path / "t.csv").write_text("timestamp,in_tokens,out_tokens\n" + "".join(f"{t},9,2\n" for t in rows))
    given = {"goal": "ttft_p95", "duration": "0.4s", "warmup": "0.1s", "workload": {"main": {"trace": trace}}}
    with scripted() as server:
        result = api.tune({"engine": {"url": server.url}} | given, out=tmp_path / "out")
    sent = {level.name: level.baseline.requests.sent for level in result.levels}
    assert sent["idle"] == 0 and sent["peak"] >= 20 and "Levels of load" in (tmp_path / "out/report.html").read_text()
