import numpy as np
import pytest
from pytest import approx

from perwatt.audit import measured
from perwatt.records.errors import InputError
from tests.audit.steady import HOUR_S, engine, gpu, history, pod, times

SIX_HOURS = times((0, 6 * HOUR_S))


def figures(model):
    """Replicas, GPUs, requests a second and watts."""
    gpus = len({uuid for replica in model.current for uuid in replica.gpus})
    return len(model.current), gpus, model.mean(model.total("finished")), model.mean(measured.metered_power_w(model))


def test_a_rollout_counts_the_pods_at_the_end_and_the_energy_of_all(tmp_path):
    before, after = times((0, 3 * HOUR_S)), times((3 * HOUR_S, 6 * HOUR_S))
    series = [*pod("old-a", before), *pod("old-b", before), *pod("new-a", after, 2, 400)]
    (model,) = history(tmp_path, series).models
    assert figures(model) == approx((1, 1, 2, (540 + 400) / 2), rel=0.01)


def test_a_counter_that_begins_again_is_neither_a_loss_nor_a_peak(tmp_path):
    (model,) = history(tmp_path, pod("a", SIX_HOURS, 2, reset_s=2 * HOUR_S)).models
    assert (figures(model)[2], measured.peaks(model, model.minutes).max()) == approx((2, 2), rel=0.002)


@pytest.mark.parametrize(("gap_s", "notes"), [(900, []), (2 * HOUR_S, ["gaps"])])
def test_a_gap_in_the_scrapes_is_no_time_of_rest(tmp_path, gap_s, notes):
    found = history(tmp_path, pod("a", times((0, HOUR_S), (HOUR_S + gap_s, 6 * HOUR_S)), 2))
    assert figures(found.models[0]) == approx((1, 1, 2, 270), rel=0.002)
    assert [note.code for note in found.notes] == notes


def test_a_gap_in_only_the_gpus_scrapes_takes_the_power_of_other_times_at_that_load(tmp_path):
    rates, metered = np.where(SIX_HOURS // HOUR_S % 2, 4.0, 1.0), SIX_HOURS < 4 * HOUR_S
    labels = {"pod": "a"}
    series = engine(labels, SIX_HOURS, rates) + gpu("GPU-a", labels, SIX_HOURS[metered], 100 * rates[metered])
    assert figures(history(tmp_path, series).models[0])[3] == approx(250, rel=0.02)


def test_hours_at_zero_replicas_cost_nothing_while_the_free_gpu_still_reports(tmp_path):
    night, day = times((2 * HOUR_S, 5 * HOUR_S)), times((0, 2 * HOUR_S), (5 * HOUR_S, 6 * HOUR_S))
    (model,) = history(tmp_path, pod("a", day) + gpu("GPU-a", {"pod": "dcgm-exporter-x"}, night, 70)).models
    assert figures(model) == approx((1, 1, 0.5, 135), rel=0.02)


@pytest.mark.parametrize(
    ("prefix", "own", "gpus"),
    [
        ("vllm:", {"namespace": "a", "pod": "p"}, {"exported_namespace": "a", "exported_pod": "p", "pod": "dcgm-1"}),
        ("vllm_", {"k8s_namespace_name": "a", "k8s_pod_name": "p"}, {"namespace": "a", "pod": "p"}),
        ("sglang:", {"kubernetes_namespace": "a", "kubernetes_pod_name": "p"}, {"pod_name": "p"}),
        ("sglang_", {"instance": "box:30000"}, {"instance": "box:9400", "Hostname": "4f2a"}),
        ("vllm:", {"pod": "p", "node": "n1"}, {"Hostname": "n1", "pod": "nvidia-dcgm-exporter-1"}),
        ("ray_vllm_", {"instance": "10.0.0.1:8080", "ReplicaId": "r"}, {"instance": "10.0.0.1:9400"}),
    ],
)
def test_the_usual_charts_labels_join_a_replica_to_its_gpus(tmp_path, prefix, own, gpus):
    series = engine(own, SIX_HOURS, prefix=prefix) + gpu("GPU-1", gpus, SIX_HOURS) + gpu("GPU-2", gpus, SIX_HOURS)
    series += gpu("GPU-3", {"Hostname": "elsewhere"}, SIX_HOURS) + gpu(
        "GPU-4", {"Hostname": "n1", "pod": "train"}, SIX_HOURS
    )
    (model,) = history(tmp_path, series).models
    assert figures(model) == approx((1, 2, 1, 540), rel=0.002)


def test_pods_of_one_name_in_two_namespaces_keep_their_own_gpus(tmp_path):
    series = []
    for namespace, watts in (("prod", 300), ("test", 100)):
        labels = {"namespace": namespace, "pod": "vllm-0"}
        series += engine(labels, SIX_HOURS) + gpu(f"GPU-{namespace}", labels, SIX_HOURS, watts)
    assert [figures(model)[3] for model in history(tmp_path, series).models] == [300, 100]
    assert [figures(model)[3] for model in history(tmp_path, series, "namespace=test").models] == [100]


def test_a_replica_and_a_gpu_that_two_jobs_scrape_count_once(tmp_path):
    series = [(n, labels | {"job": job}, t, v) for job in "ab" for n, labels, t, v in pod("a", SIX_HOURS)]
    assert figures(history(tmp_path, series).models[0]) == approx((1, 1, 1, 270), rel=0.002)


def test_data_parallel_ranks_are_one_replica_with_the_load_of_all(tmp_path):
    series = [
        each for rank in "01" for each in engine({"pod": "a", "instance": f"a:800{rank}", "engine": rank}, SIX_HOURS)
    ]
    (model,) = history(tmp_path, series + gpu("GPU-a", {"pod": "a"}, SIX_HOURS)).models
    assert (*figures(model), len(model.latest.ranks)) == approx((1, 1, 2, 270, 2), rel=0.002)


def test_the_gpus_of_a_leaders_workers_are_its_own(tmp_path):
    others = [each for name in ("big-0-1", "big-1") for each in gpu(f"GPU-{name}", {"pod": name}, SIX_HOURS)]
    assert figures(history(tmp_path, pod("big-0", SIX_HOURS) + others).models[0]) == approx((1, 2, 1, 540), rel=0.002)


def test_gpus_that_match_no_replica_are_reported(tmp_path):
    series = engine({"pod": "a"}, SIX_HOURS) + gpu("GPU-1", {"Hostname": "n1"}, SIX_HOURS)
    assert [note.code for note in history(tmp_path, series).notes] == ["gpus-unmatched"]


def test_engines_on_one_host_get_the_gpus_that_follow_their_load_and_no_empty_one(tmp_path):
    waves = {"a": 1 + np.sin(SIX_HOURS / 900), "b": 1 + np.cos(SIX_HOURS / 700), "c": 0 * SIX_HOURS}
    series, host = [], {"instance": "box:9400"}
    for port, (name, rates) in enumerate(waves.items(), 8000):
        series += engine({"instance": f"box:{port}"}, SIX_HOURS, rates, model=name)
    for uuid, name in (("0", "b"), ("1", "a"), ("2", "c"), ("3", "b"), ("empty", "c")):
        series += gpu(uuid, host, SIX_HOURS, 100 + 200 * waves[name])
        series += gpu(uuid, host, SIX_HOURS, 70_000.0 * (uuid != "empty"), metric="DCGM_FI_DEV_FB_USED")
    assert [model.latest.gpus for model in history(tmp_path, series).models] == [["1"], ["0", "3"], ["2"]]


def test_replicas_that_share_a_gpu_divide_its_power(tmp_path):
    series = [each for name in "ab" for each in engine({"pod": name}, SIX_HOURS) + gpu("G", {"pod": name}, SIX_HOURS)]
    assert figures(history(tmp_path, series).models[0]) == approx((2, 1, 2, 270), rel=0.002)


@pytest.mark.parametrize(
    ("metric", "values", "watts"),
    [
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 300_000 * SIX_HOURS, 300),
        ("DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL", 300 * SIX_HOURS, 300),
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 0, 270),
    ],
)
def test_the_energy_counter_outranks_the_gauge_unless_it_is_stuck(tmp_path, metric, values, watts):
    series = pod("a", SIX_HOURS) + gpu("GPU-a", {"pod": "a"}, SIX_HOURS, values, metric=metric)
    assert figures(history(tmp_path, series).models[0])[3] == approx(watts, rel=0.002)


def test_one_model_on_two_kinds_of_gpu_is_two_entries(tmp_path):
    series = pod("a", SIX_HOURS) + engine({"namespace": "llm", "pod": "b"}, SIX_HOURS)
    series += gpu("GPU-b", {"pod": "b"}, SIX_HOURS, name="NVIDIA L4")
    assert [model.latest.gpu_name[-2:] for model in history(tmp_path, series).models] == ["M3", "L4"]


def test_the_idle_share_is_of_all_replicas_time(tmp_path):
    series = pod("a", SIX_HOURS, 1.0 * (SIX_HOURS < 3 * HOUR_S)) + pod("b", SIX_HOURS, 0, 115)
    assert measured.idle_share(history(tmp_path, series).models[0]) == approx(0.75, abs=0.01)


def test_sglangs_tpot_is_of_the_tokens_that_it_timed_and_its_idle_share_ignores_a_stale_gauge(tmp_path):
    own = engine({"pod": "a"}, SIX_HOURS, 0.5, prefix="sglang:", tpot_s=0.01)
    _, labels, _, requests = own[1]
    series = [(own[0][0], labels, SIX_HOURS, 0 * requests), *own[1:]]
    counters = {"inter_token_latency_seconds_count": 50, "e2e_request_latency_seconds_sum": 2}
    for name, each in (counters | {"e2e_request_latency_seconds_count": 1}).items():
        series.append((f"sglang:{name}", labels, SIX_HOURS, each * requests))
    (model,) = history(tmp_path, series).models
    assert (measured.tpot_s(model), measured.idle_share(model)) == approx((0.99 / 50, np.exp(-1)), rel=0.01)


def test_a_busy_model_whose_counters_were_dropped_is_not_taken_for_idle(tmp_path):
    with pytest.raises(InputError, match="no counter of its tokens"):
        history(tmp_path, [series for series in pod("a", SIX_HOURS) if "generation" not in series[0]])


def test_gpu_metrics_alone_are_refused_in_one_sentence(tmp_path):
    with pytest.raises(InputError, match="no vLLM or SGLang metrics"):
        history(tmp_path, gpu("GPU-a", {}, SIX_HOURS))
