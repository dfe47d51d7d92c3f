import itertools
import random

import pytest
from msgspec.structs import replace

from perwatt.records.errors import InputError
from perwatt.records.load import Distribution, Load, RequestClass, Stretch
from perwatt.workload.check import check_load
from perwatt.workload.levels import find_day, load_at, peak_load
from perwatt.workload.scale import at_rate, rate_of, steady
from perwatt.workload.source import RequestSource


def trace_of(path, *parts, start_s=0.0):
    """Each part is minutes, requests a second, and the two lengths."""
    draw, lines, now_s = random.Random(0), ["timestamp,prompt_tokens,output_tokens"], start_s
    for minutes, rate, prompt, output in parts:
        times = sorted(draw.uniform(now_s, now_s + 60 * minutes) for _ in range(round(60 * minutes * rate)))
        lines += [f"{time:.3f},{prompt},{output}" for time in times]
        now_s += 60 * minutes
    path.write_text("\n".join(lines))
    return RequestClass(trace=str(path))


def day_of(tmp_path, *parts):
    load = Load(classes={"main": trace_of(tmp_path / "day.csv", *parts)}, duration_s=None)
    return load, {level.name: level for level in find_day(load).levels}


def sent(load):
    source = RequestSource(load)
    return source.due(load.warmup_s + load.duration_s)


def test_the_levels_share_out_all_of_the_time_and_the_requests(tmp_path):
    _, levels = day_of(tmp_path, (60, 1, 100, 50), (120, 0, 0, 0), (60, 6, 100, 50))
    assert list(levels) == ["idle", "low", "high", "peak"]
    assert [level.share_of_time for level in levels.values()][:2] == pytest.approx([0.5, 0.25], abs=0.01)
    assert sum(level.share_of_time for level in levels.values()) == pytest.approx(1)
    assert sum(level.share_of_time * level.rate_per_s for level in levels.values()) == pytest.approx(7 / 4, rel=0.02)


def test_the_peak_is_found_by_work_and_a_ten_minute_burst_counts(tmp_path):
    load, levels = day_of(tmp_path, (200, 2, 50, 20), (10, 1, 2000, 200), (100, 2, 50, 20))
    assert all(200 * 60 - 30 <= start_s < 210 * 60 for start_s in levels["peak"].starts_s)
    assert {request.prompt_tokens for request in sent(peak_load(load))} == {2000}


def test_long_prompts_that_are_little_work_get_a_level_of_their_own(tmp_path):
    load, levels = day_of(tmp_path, (60, 0.2, 8000, 100), (60, 4, 500, 200))
    assert levels["long-prompts"].extreme and levels["long-prompts"].work < 0.7
    assert {request.prompt_tokens for request in sent(load_at(load, levels["long-prompts"]))} == {8000}


def test_a_class_that_is_absent_at_the_peak_gets_a_level_and_keeps_its_place_in_the_day(tmp_path):
    chat = trace_of(tmp_path / "chat.csv", (30, 4, 500, 200), (30, 0.5, 500, 200))
    batch = trace_of(tmp_path / "batch.csv", (20, 1, 500, 200), start_s=2400)
    load = Load(classes={"chat": chat, "batch": batch})
    own = next(level for level in find_day(load).levels if level.name.startswith("batch-"))
    assert min(own.starts_s) >= 2390
    assert {request.class_name for request in sent(load_at(load, own))} == {"chat", "batch"}
    assert {request.class_name for request in sent(peak_load(load))} == {"chat"}


def test_an_idle_level_sends_nothing_and_ends(tmp_path):
    load, levels = day_of(tmp_path, (10, 1, 100, 50), (30, 0, 0, 0), (10, 1, 100, 50))
    idle = load_at(load, levels["idle"])
    assert sent(idle) == [] and RequestSource(idle).done(idle.warmup_s + idle.duration_s)


@pytest.mark.parametrize(
    ("minutes", "fields", "cut"),
    [
        (4, {}, False),
        (6, {}, True),
        (4, {"duration_s": 60}, True),
        (1, {"duration_s": 60}, False),
        (60, {"requests": 100}, False),
    ],
)
def test_only_a_trace_that_outlasts_a_run_is_cut(tmp_path, minutes, fields, cut):
    load = Load(classes={"main": trace_of(tmp_path / "t.csv", (minutes, 1, 9, 9))}, **{"duration_s": None} | fields)
    assert (find_day(load) is not None) == cut


def test_a_trace_of_years_is_refused_with_the_likely_cause(tmp_path):
    (path := tmp_path / "t.csv").write_text("timestamp,prompt_tokens,output_tokens\n0,5,5\n90000000,5,5\n")
    with pytest.raises(InputError, match="timestamp_ms"):
        find_day(Load(classes={"main": RequestClass(trace=str(path))}))


def test_a_peak_rate_adds_a_level_that_takes_no_time():
    load = Load(classes={"a": RequestClass(rate=1), "b": RequestClass(rate=3)})
    usual, peak = find_day(load, 12).levels
    assert (usual.share_of_time, peak.name, peak.share_of_time) == (1, "peak", 0)
    assert [kind.rate for kind in load_at(load, peak).classes.values()] == [3, 9]
    assert find_day(load, 4) is None


def test_a_faster_stretch_goes_round_and_round_with_new_text(tmp_path):
    kind = trace_of(tmp_path / "t.csv", (1, 1, 10, 10), (1, 2, 20, 10))
    load = Load(classes={"main": replace(kind, stretch=Stretch(start_s=70, end_s=100))}, warmup_s=0)
    requests = sent(faster := at_rate(load, 10))
    assert rate_of(faster) == pytest.approx(10) and len(requests) == pytest.approx(600, rel=0.03)
    assert {request.prompt_tokens for request in requests} == {20} and requests[-1].lap > 5


def test_a_closed_loop_is_opened_at_a_rate(tmp_path):
    traced = replace(trace_of(tmp_path / "t.csv", (1, 1, 10, 10)), concurrency=6)
    load = steady(at_rate(Load(classes={"a": RequestClass(concurrency=2), "b": traced}), 8))
    counts = [len(list(group)) for _, group in itertools.groupby(sorted(r.class_name for r in sent(load)))]
    assert counts == pytest.approx([2 * 65, 6 * 65], rel=0.2)


def test_a_warm_up_that_wraps_is_the_last_seconds_of_the_window():
    lengths = {"distribution": "uniform", "min": 1, "max": 999}
    kind = RequestClass(rate=3, output_tokens=Distribution(**lengths))
    requests = sent(Load(classes={"main": kind}, duration_s=30, warmup_s=10, wraps=True))
    warm, last = [r for r in requests if not r.measured], [r for r in requests if r.scheduled_s >= 30]
    assert len(warm) > 10 and [r.output_tokens for r in warm] == [r.output_tokens for r in last]
    assert [r.scheduled_s + 30 for r in warm] == pytest.approx([r.scheduled_s for r in last])


def test_a_stretch_outside_its_trace_is_refused(tmp_path):
    kind = replace(trace_of(tmp_path / "t.csv", (1, 1, 10, 10)), stretch=Stretch(start_s=900, end_s=960))
    with pytest.raises(InputError, match="holds no request"):
        check_load(Load(classes={"main": kind}))
