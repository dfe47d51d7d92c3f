import json
import os
import random
from itertools import count, cycle
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt import api
from perwatt.workload import metrics_traffic
from perwatt.workload.lengths import draw
from perwatt.workload.metrics_traffic import read_traffic
from tests.standins.server import Fault, scripted
from tests.study.scrapes import scrape

SIMULATED = {"simulate": "h100-sxm", "model": "qwen3-8b"}


def saved(folder, *scrapes):
    """Each in a file of its own, with its time on the file."""
    paths = [folder / f"{number}.prom" for number in range(len(scrapes))]
    for path, (time_s, text) in zip(paths, scrapes, strict=True):
        path.write_text(text)
        os.utime(path, (1.8e9 + time_s,) * 2)
    return [str(path) for path in paths]


def drawn(length, count=1500):
    rng = random.Random(1)
    return [draw(length, rng) for _ in range(count)]


def test_two_scrapes_give_the_rate_and_the_lengths_of_what_came_between(tmp_path):
    before, after = scrape([10] * 500, [10] * 500), scrape([10] * 500 + [900] * 120, [10] * 500 + [110] * 120)
    found = read_traffic(saved(tmp_path, (60, after), (0, before)), print)
    assert found.rate_per_s == 2
    prompts, outputs = drawn(found.prompt_tokens), drawn(found.output_tokens)
    assert 500 < min(prompts) <= max(prompts) <= 1000
    assert (fmean(prompts), fmean(outputs)) == pytest.approx((900, 110), rel=0.01)


def test_dates_before_the_scrapes_of_one_file_give_the_rate(tmp_path):
    text = f"2026-03-01 10:00:00\n{scrape([9], [9])}2026-03-01 10:00:10\n{scrape([9] * 31, [9] * 31)}"
    assert read_traffic(saved(tmp_path, (0, text)), print).rate_per_s == 3


@pytest.mark.parametrize(("second_from_s", "rate"), [(0, 2), (10, 1)], ids=["replicas", "restart"])
def test_replicas_add_up_and_the_two_sides_of_a_restart_do_not(second_from_s, rate, tmp_path):
    ends = [(1, 0, 5), (1, 10, 15), (2, second_from_s, 1), (2, second_from_s + 10, 11)]
    scrapes = [(time_s, scrape([9] * n, [9] * n, started)) for started, time_s, n in ends]
    assert read_traffic(saved(tmp_path, *scrapes), print).rate_per_s == rate


def test_sglang_without_histograms_gives_its_means(tmp_path):
    names = {"num_requests": 10, "prompt_tokens": 7000, "generation_tokens": 500}
    text = "".join(f'sglang:{name}_total{{model_name="m"}} {value}\n' for name, value in names.items())
    found = read_traffic(saved(tmp_path, (0, text)), print)
    assert (found.prompt_tokens, found.output_tokens, found.rate_per_s) == (700, 50, None)


@given(st.lists(st.integers(1, 4000), min_size=1, max_size=30))
def test_drawn_lengths_keep_the_true_mean(tmp_path_factory, lengths):
    (path,) = saved(tmp_path_factory.mktemp("scrape"), (0, scrape(lengths, lengths)))
    sample = drawn(read_traffic([path], print).prompt_tokens)
    assert fmean(sample) == pytest.approx(fmean(lengths), abs=0.5 + 0.05 * max(lengths))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("llamacpp:prompt_tokens_total 5\n", "llama.cpp counts no requests"),
        (scrape([], []), "finished no request"),
        (scrape([9], [9]), "no rate"),
    ],
)
def test_what_shows_too_little_is_refused_with_the_cause(text, cause, tmp_path):
    with pytest.raises(api.Error, match=cause):
        api.bench({"engine": SIMULATED, "workload": {"main": {"traffic_of": saved(tmp_path, (0, text))}}})


def test_several_files_follow_one_flag_and_the_result_says_how_coarse_they_are(perwatt, tmp_path):
    files = saved(tmp_path, (0, scrape([], [])), (10, scrape([300] * 50, [30] * 50)))
    done = perwatt("bench", "--simulate", "h100-sxm", "--model", "qwen3-8b", "--traffic-of", *files, "--json")
    result = json.loads(done.stdout)
    assert result["requests"]["sent"] == pytest.approx(5 * 60, rel=0.2)
    assert result["prompt_tokens"] / result["requests"]["sent"] == pytest.approx(300, rel=0.05)
    assert any("within a factor of 2.5" in note for note in result["notes"])


@pytest.mark.slow
def test_a_live_server_is_only_read_and_a_resume_keeps_its_first_traffic(monkeypatch, tmp_path):
    monkeypatch.setattr(metrics_traffic, "SHORTEST_WATCH_S", 1.0)
    finished = count(100, 150)

    def metrics(seen):
        return Fault(status=200, body=scrape([300] * (n := next(finished)), [8] * n).encode())

    with scripted(script=metrics) as server:
        study = {"engine": SIMULATED, "workload": {"main": {"traffic_of": [server.url]}}, "duration": "1s"}
        study |= {"warmup": 0, "knobs": {"gpu.clock": [1500]}}
        first, again = (api.tune(study, out=tmp_path / "out") for _ in range(2))
    assert ([(seen.method, seen.path) for seen in server.others], server.requests) == ([("GET", "/metrics")] * 2, [])
    assert again.baseline == first.baseline
    assert any("histograms are coarse" in note for note in again.notes)


def after(requests, date="", tokens=40, started=None):
    return f"{date}\n{scrape([tokens] * requests, [tokens] * requests, started)}"


NINE, TEN_PAST = "2026-03-01T09:00:00+01:00", "2026-03-01T09:10:00+01:00"


@pytest.mark.parametrize(
    "texts",
    [
        [after(100, NINE), after(700, TEN_PAST), after(9000, NINE), after(9600, TEN_PAST)],
        [after(100, NINE), after(900, NINE)],
        [after(100, NINE), after(9000, "2026-03-01T09:00:01+01:00")],
        [after(900, NINE), after(300, TEN_PAST)],
        [after(900), after(300, tokens=700)],
        [after(900) + after(300)],
    ],
    ids=["replicas", "same date", "jump", "restart", "undated restart", "restart in one file"],
)
def test_scrapes_that_cannot_be_of_one_process_are_refused(texts, tmp_path):
    with pytest.raises(api.Error, match="several servers"):
        read_traffic(saved(tmp_path, *((60 * n, text) for n, text in enumerate(texts))), print)


def test_replicas_without_a_start_time_add_up_when_each_has_its_own_file(tmp_path):
    files = saved(tmp_path, *((0, after(n, NINE) + after(n + 600, TEN_PAST)) for n in (100, 9000)))
    assert read_traffic([*files, files[0]], print).rate_per_s == 2


@pytest.mark.parametrize(
    ("date", "rate"),
    [
        ("Sun Mar  1 09:{}0:00 -05 2026", 1),
        ("Sun Mar  1 09:{}0:00 +0545 2026", 1),
        ("Sun 01 Mar 2026 09:{}0:00 PM UTC", 1),
        ("dim. 01 mars 2026 09:{}0:00 CET", None),
        ("2026年  3月  1日 日曜日 09:{}0:00 JST", None),
        ("su 1.3.2026 09.{}0.00 +0200", None),
    ],
)
def test_a_date_is_read_or_gives_no_rate_and_never_yields_to_the_files_times(date, rate, tmp_path):
    files = saved(tmp_path, (0, after(100, date.format(1))), (20, after(700, date.format(2))))
    assert read_traffic(files, print).rate_per_s == rate


@pytest.mark.parametrize(("apart_s", "cpu_s", "rate"), [(60, 30, 10), (2, 0, None), (-60, 0, None), (60, 900, None)])
def test_the_times_of_copied_files_give_no_rate(apart_s, cpu_s, rate, tmp_path):
    files = saved(tmp_path, (0, after(100)), (apart_s, f"{after(700)}process_cpu_seconds_total {cpu_s}\n"))
    assert read_traffic(files, print).rate_per_s == rate


@pytest.mark.parametrize("starts", [(1.7e9, 1.6e9), (None, None)])
def test_a_url_at_which_two_replicas_answer_is_refused(starts, monkeypatch):
    monkeypatch.setattr(metrics_traffic, "SHORTEST_WATCH_S", 0.01)
    pods = cycle([after(100, started=starts[0]), after(900, started=starts[1])])
    with (
        scripted(script=lambda seen: Fault(status=200, body=next(pods).encode())) as server,
        pytest.raises(api.Error, match="several servers"),
    ):
        read_traffic([server.url], print)
