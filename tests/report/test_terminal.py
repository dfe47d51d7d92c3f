import io
import re

import pytest
from msgspec.structs import replace
from rich.console import Console

from perwatt.records.plan import LeftOut, Plan, Proposal
from perwatt.records.run import Progress
from perwatt.records.tune_result import Capacity, Gain, PerDay
from perwatt.report.progress import LiveProgress
from perwatt.report.terminal import show_bench, show_plan
from perwatt.report.tune_answer import show_tune
from perwatt.wording.phrases import change, gain_line, number
from tests.report import samples


def test_a_bench_without_a_sensor_says_so_and_shows_no_joules(capsys):
    show_bench(samples.bench(None, goal="throughput"))
    out = capsys.readouterr().out
    assert "Goal: throughput" in out
    assert re.search(r"Energy +not measured", out)
    assert " J" not in out


def test_energy_is_said_to_cover_the_gpus_only_and_a_missing_reading_is_not_zero(capsys):
    show_bench(samples.bench(2.0))
    out = capsys.readouterr().out
    assert "2.00 J per output token (GPUs only)" in out
    assert re.search(r"A10 +n/a +200 W", out)


def test_an_engine_across_hosts_gets_a_line_for_each_and_their_sum(capsys):
    result = samples.bench()
    gpus = [
        replace(result.gpus[0], host=host, joules=joules) for host, joules in (("a", 600.0), ("a", 600.0), ("b", 300.0))
    ]
    show_bench(replace(result, gpus=gpus))
    assert re.search(r"a +1,200 J +20.0 W\nb +300 J +5.00 W\nall hosts +1,500 J +25.0 W", capsys.readouterr().out)


def test_a_simulated_result_says_so_with_its_grade(capsys):
    show_tune(samples.tune(simulated=True, profile_grade="estimated"))
    assert "simulated (profile grade: estimated)" in capsys.readouterr().out


def test_a_tune_leads_with_its_verdict_and_sets_the_recipe_beside_the_baseline(capsys):
    show_tune(samples.tune())
    out = capsys.readouterr().out
    assert out.startswith("Verdict: improved")
    assert re.search(r"GPU energy per output token +2.00 J +1.50 J +-25%", out)
    assert re.search(r"TTFT p95 of chat +400 ms +100 ms +-75%", out)
    assert 'chat: {"priority":-1}' in out


def test_a_tune_answers_a_managers_questions_before_the_recipe(capsys):
    bill = PerDay(baseline_kwh=40, best_kwh=30, baseline_cost=108, best_cost=56, baseline_rent=100, best_rent=50)
    show_tune(samples.tune(per_day=bill, capacity=Capacity(baseline_per_s=9.0, best_per_s=7.0, peak_per_s=4.0)))
    out = " ".join(capsys.readouterr().out.split())
    parts = ["10 kWh a day less", "GPUs: 1, as before", "electricity 8 -> 6; GPU rent 100 -> 50", "Replies: no slower"]
    places = [out.index(part) for part in [*parts, "The peak is 4.00", "Problems: power-capped", "Recipe:"]]
    assert places == sorted(places)


def test_markup_and_escapes_in_a_models_text_stay_text(capsys):
    show_tune(samples.tune(samples.HOSTILE))
    out = capsys.readouterr().out
    assert r"[bold red]x[/] :smile: \x1b[2J" in " ".join(out.split())
    assert "\x1b" not in out


@pytest.mark.parametrize("columns", [30, 44, 60])
def test_a_narrow_terminal_loses_no_figure(columns, capsys, monkeypatch, verbose):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    show_bench(samples.bench())
    show_tune(samples.tune())
    out = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert max(map(len, out.splitlines())) <= columns
    assert all(figure in " ".join(out.split()) for figure in ("1.2 s", "1,695 MHz", "-75%"))


def test_the_plan_gives_each_premise_and_what_was_left_out(capsys, verbose):
    plan = Plan(knobs=[Proposal("gpu.clock", [1200, 900], "Decode waits.")], left_out=[LeftOut("swap", "It is gone.")])
    show_plan(plan, goal="chat.ttft_p95", lines=["About 20 min."], dry_run=True)
    out, err = capsys.readouterr()
    assert out == ""
    for expected in ("TTFT p95 of chat", "gpu.clock = 1200, 900", "Decode waits.", "swap: It is gone.", "20 min"):
        assert expected in err


def follow_a_trial(console, seconds):
    now = [0.0]
    live = LiveProgress(console, clock=lambda: now[0])
    live.budget(0, 600)
    live.step("Trial 1")
    for second in range(1, seconds + 1):
        now[0] = second
        counts = {"requests_ok": second, "requests_failed": 0, "output_tokens": 50.0 * second}
        assert live.watch(Progress(elapsed_s=second, share_done=second / seconds, ttft_s={}, **counts)) is False
    live.trial("One trial of many.")
    for _ in range(2):
        live.stage("It went well.")
    return live


@pytest.mark.parametrize(
    ("seconds", "signs_of_life"), [(60, []), (120, ["at most 8 min left, Trial 1, 100%, 120 ok, 50.0 tokens/s"])]
)
def test_a_log_gets_a_line_a_stage_and_one_in_a_long_silence(seconds, signs_of_life):
    follow_a_trial(Console(file=(pipe := io.StringIO()), force_terminal=False), seconds)
    assert pipe.getvalue().splitlines() == [*signs_of_life, f"[at most {10 - seconds // 60} min left] It went well."]


def test_a_terminal_gets_one_bar_with_the_time_left():
    console = Console(file=(screen := io.StringIO()), force_interactive=True, width=60)
    console.print(follow_a_trial(console, 150))
    assert screen.getvalue() == "#####--------------- at most 7.5 min left, Trial 1, 100%, 1…\n"


@pytest.mark.parametrize(
    ("goal", "estimate", "expected"),
    [
        ("energy", 0.25, "25% lower"),
        ("throughput", 0.25, "25% higher"),
        ("throughput", -0.75, "75% lower"),
        ("chat.ttft_p95", 0.96, "25 times lower"),
        ("chat.ttft_p95", -0.05, "5.0% higher"),
    ],
)
def test_a_gain_is_put_in_the_goals_own_direction(goal, estimate, expected):
    assert expected in gain_line(Gain(estimate=estimate, low=-0.9, high=0.99), goal)


def test_a_large_gain_and_its_interval_are_both_in_times():
    assert "8.0 times lower (95% interval: 2.0 to 10.0 times)" in gain_line(
        Gain(estimate=0.875, low=0.5, high=0.9), "ttft_p95"
    )
    assert "4.0 times higher (95% interval: 3.0 to 5.0 times)" in gain_line(
        Gain(estimate=3, low=2, high=4), "throughput"
    )


def test_an_interval_whose_far_end_says_nothing_gives_only_the_near_one():
    line = gain_line(Gain(estimate=0.9, low=0.2, high=0.9999), "ttft_p95")
    assert line.endswith("10 times lower (95% interval: at least 1.2 times).")


def test_small_figures_keep_three_digits_and_changes_need_both_sides():
    assert [number(0.00123, "J"), number(12345.6), number(None, "W")] == ["0.00123 J", "12,346", "n/a"]
    assert [change(2, 1), change(None, 1), change(1, 1)] == ["-50%", "", "same"]
