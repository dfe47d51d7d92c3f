import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from pytest import approx

from perwatt import api
from perwatt.doctor.evidence import Launch
from perwatt.records.rig_facts import RigFacts
from perwatt.records.watch_status import Rates
from perwatt.results.journal import stored_facts
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of
from perwatt.watch.proved import Proved, proved_in
from perwatt.watch.watcher import Watcher
from tests.watch.rounds import GPU, PERIOD_S, WINDOW_S, round_of, rounds_of, scrape

CHAT = {"rate": 2, "prompt_tokens": 512, "output_tokens": 128, "slo": {"tpot_p95": "26ms", "e2e_p95": "none"}}
STUDY = {
    "engine": {"simulate": "h200", "model": "qwen3-8b", "command": "vllm serve Qwen/Qwen3-8B --max-num-seqs 128"},
    "workload": {"chat": CHAT},
    "knobs": {"pace.tpot": ["25ms"]},
    "gpu_control": False,
}
PACED = {"pace.tpot": "25ms"}


@pytest.fixture(scope="module")
def proved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study") / "result"
    assert api.tune(STUDY, out=folder).best.settings == PACED
    return replace(proved_in(folder), simulated=False)  # The simulator stands in for the real GPU on both sides.


def serve(settings, minutes, seed=7, **traffic):
    study = study_of(STUDY | {"workload": {"chat": CHAT | traffic}, "duration": f"{minutes}m", "seed": seed})
    rig = SimulatedRig(study)
    rig.apply(settings)
    return rig.run(study.load)


def watched(proved, *runs):
    watcher = Watcher([gpu.info for gpu in runs[0].gpus], ["e"], PERIOD_S, WINDOW_S, proved)
    return [watcher.add(each) for each in rounds_of(runs)]


@pytest.mark.parametrize(("accepted", "fell"), [(0.6, False), (0.56, False), (0.7, False), (0.45, True)])
def test_fewer_accepted_drafts_are_drift(accepted, fell):
    level = Rates(seconds=60, output_tokens_per_s=200, tokens_per_step=2.5)  # Three tokens in five are drafts.
    watcher = Watcher([], ["e"], PERIOD_S, WINDOW_S, Proved(levels=[level]))
    for t_s in range(5, 400, 5):
        engine = scrape(200 * t_s, t_s, finished=t_s, accepted_tokens=accepted * 200 * t_s)
        status = watcher.add(replace(round_of(t_s, {"e": engine}), gpus=[]))
    assert drifted(status) == ({"acceptance"} if fell else set())
    assert ("--prompts" in (status.advice or "")) == fell


def drifted(status):
    return {each.figure for each in status.drift if each.drifted}


def test_like_traffic_is_compared_and_silent_and_its_saving_is_near_the_truth(proved):
    paced, plain = serve(PACED, 10), serve({}, 10)
    statuses = watched(proved, paced)
    assert not any(map(drifted, statuses)) and statuses[-1].advice is None
    assert {"load", "prompt_tokens", "ttft", "tpot", "joules_per_output_token", "pace"} <= {
        each.figure for each in statuses[-1].drift
    }
    truth = watched(None, plain)[-1].gpus[0].joules - statuses[-1].gpus[0].joules
    assert statuses[-1].estimated_saved_joules == approx(truth, rel=0.15)


@pytest.mark.parametrize(
    ("settings", "traffic", "figures", "advice"),
    [
        (PACED, {"prompt_tokens": 1024}, {"prompt_tokens"}, "tune again"),
        (PACED, {"rate": 5}, {"load"}, "tune again"),
        ({}, {}, {"pace", "joules_per_output_token"}, "Deploy it again"),
    ],
    ids=["prompts double", "the load grows", "the pace is lost"],
)
def test_a_change_is_raised_within_ten_minutes(proved, settings, traffic, figures, advice):
    last = watched(proved, serve(PACED, 5), serve(settings, 6, **traffic))[-1]
    assert figures <= drifted(last) and advice in last.advice


def test_a_quiet_hour_costs_more_a_token_and_is_no_drift(proved):
    last = watched(proved, serve(PACED, 6, rate=0.4))[-1]
    assert not drifted(last) and "joules_per_output_token" not in {each.figure for each in last.drift}


def test_nothing_is_saved_once_the_pace_is_lost(proved):
    last = watched(proved, serve({}, 6))[-1]
    assert abs(last.estimated_saved_joules) < 0.1 * last.gpus[0].joules


def test_a_simulated_study_gives_no_saving(proved):
    last = watched(replace(proved, simulated=True), serve(PACED, 1))[-1]
    assert last.estimated_saved_joules is None and last.window.power_w


def drift_of(proved, launch, gpu=GPU, pace_s=0.025, **reading):
    watcher = Watcher([gpu], ["e"], 5, 5, proved)
    status = watcher.add(round_of(5, {"e": scrape(0, pace_s=pace_s)}, gpu, {"e": launch}, power_w=90, **reading))
    return {each.figure: each.text for each in status.drift if each.drifted}


def test_another_version_other_flags_and_another_pace_are_named(proved):
    proved = replace(proved, version="0.30.0")
    same = Launch(engine="vllm", version="0.30.0", flags=proved.flags | {"port": "9", "api-key": "k"}, started=True)
    assert drift_of(proved, same) == {}
    assert "0.31.0" in drift_of(proved, replace(same, version="0.31.0"))["engine_version"]
    changed = replace(same, flags=same.flags | {"max-num-seqs": "64", "enforce-eager": True})
    assert drift_of(proved, changed)["flags"].endswith("--enforce-eager, --max-num-seqs.")
    assert "10 ms" in drift_of(proved, same, pace_s=0.01)["pace"]
    assert drift_of(proved, Launch()) == {}


def test_a_cap_or_a_lock_that_a_reboot_took_away(proved):
    assert "150 W, not 120 W" in drift_of(replace(proved, power_limit_w=120), Launch())["gpu_settings"]
    assert "lock" in drift_of(replace(proved, clock_mhz=1200), Launch(), sm_clock_mhz=1695)["gpu_settings"]
    assert drift_of(replace(proved, power_limit_w=150, clock_mhz=1200), Launch(), sm_clock_mhz=1200) == {}


def test_two_replicas_of_the_studys_one_engine_are_each_compared_with_it(proved):
    run = serve(PACED, 6)
    gpus = [run.gpus[0].info, replace(run.gpus[0].info, uuid="twin")]
    watcher = Watcher(gpus, ["e", "f"], PERIOD_S, WINDOW_S, proved)
    for each in rounds_of([run]):
        (sample,), (engine,) = each.samples.values(), each.scrapes.values()
        samples = {gpu.uuid: sample for gpu in gpus}
        last = watcher.add(replace(each, gpus=gpus, samples=samples, scrapes={"e": engine, "f": engine}))
    assert not drifted(last)
    assert last.estimated_saved_joules == approx(2 * watched(proved, run)[-1].estimated_saved_joules)


def test_a_sweep_is_compared_at_each_rate_at_which_the_server_kept_up(tmp_path):
    api.sweep(STUDY | {"duration": "30s"}, rates=[1, 3, 12], out=tmp_path / "swept")
    last = watched(proved_in(tmp_path / "swept"), serve({}, 6))[-1]
    assert not drifted(last)
    assert {"ttft", "tpot", "joules_per_output_token"} <= {each.figure for each in last.drift}


def test_a_tune_on_several_nodes_says_what_it_ran_on(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/1/tune", tmp_path / "tune")
    facts = stored_facts(folder)
    lane = (folder / "journal").rename(tmp_path / "node-1")
    (folder / "journal").mkdir()
    lane.rename(folder / "journal" / lane.name)
    assert stored_facts(folder) == facts != RigFacts(engine=None)


def test_the_share_of_time_that_pacing_was_off_is_exported_by_reason():
    watcher = Watcher([GPU], ["e"], 5, 10, None)
    for t_s, off_s in ((5, 100), (10, 104)):
        counters = {"pace_paused_s": t_s / 10, "pace_stepping_s": t_s / 10, "pace_off_s": {"unpaced-request": off_s}}
        status = watcher.add(round_of(t_s, {"e": scrape(t_s, t_s, pace_s=0.025, **counters)}, power_w=90))
    assert status.engines[0].pace_off == {"unpaced-request": pytest.approx(0.8)}
    assert "pace-off" in [finding.code for finding in status.findings]
