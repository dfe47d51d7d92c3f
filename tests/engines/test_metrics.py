from msgspec.structs import replace

from perwatt.analysis.engine_state import EngineState
from perwatt.engines.metrics import parse_metrics


def sglang(*lines):
    return parse_metrics("".join(f"sglang:{line}\n" for line in lines), 0)


def test_a_queues_total_is_not_added_to_its_parts_by_priority_but_counters_are():
    (sample,) = sglang(
        *(f'num_running_reqs{{priority="{p}"}} {n}' for p, n in [("5", 4), ("", 7), ("None", 3)]),
        *(f'prompt_tokens_total{{priority="{p}"}} {n}' for p, n in [("", 100), ("5", 40)]),
    ).values()
    assert (sample.running, sample.prompt_tokens) == (7, 140)


def test_each_data_parallel_rank_counts_once_whichever_gpus_report_it():
    gpus = [(dp, pp, tp) for dp in range(3) for pp in range(2) for tp in range(4 * dp + 1, 4 * dp + 5)]
    ranks = sglang(*(f'num_running_reqs{{dp_rank="{d}",pp_rank="{p}",tp_rank="{t}"}} {5 + d}' for d, p, t in gpus))
    assert {rank: sample.running for rank, sample in ranks.items()} == {"0": 5, "1": 6, "2": 7}


def test_sglangs_output_is_counted_as_it_is_made_where_the_version_can():
    live = [
        f'realtime_tokens_total{{dp_rank="{rank}",mode="{mode}"}} {count}'
        for rank in (0, 1)
        for mode, count in [("decode", 600), ("prefill_compute", 9000)]
    ]
    assert [sample.output_tokens for sample in sglang(*live, "generation_tokens_total 50").values()] == [600, 600]
    assert sglang("generation_tokens_total 50")["0"].output_tokens == 50


def test_sglangs_first_tokens_count_although_no_decode_step_makes_them():
    scrape = sglang('realtime_tokens_total{mode="decode"} 120', "time_to_first_token_seconds_count 8")
    assert scrape["0"].output_tokens == 128


def test_sglangs_stale_count_of_running_requests_is_corrected_from_its_counters():
    """Three streams decode for six seconds, and the gauge catches up only in the last two."""
    samples = [
        replace(
            sglang(
                f"num_running_reqs {running}",
                f'realtime_tokens_total{{mode="decode"}} {24 * t_s}',
                f"inter_token_latency_seconds_sum {3 * t_s}",
            )["0"],
            t_s=t_s,
        )
        for t_s, running in enumerate([0, 0, 1, 1, 3, 3])
    ]
    assert [sample.running for sample in EngineState(samples).busy] == [3] * 6


def test_each_rank_has_its_own_pacing_metrics():
    text = """vllm:num_requests_running{engine="0"} 1
vllm:num_requests_running{engine="1"} 1
perwatt_pace_enabled{engine="0",reason=""} 1
perwatt_pace_seconds{engine="0",fixed="false"} 0.025
perwatt_pace_paused_seconds_total{engine="0"} 7
perwatt_pace_off_seconds_total{engine="0",reason="kv-cache"} 2
perwatt_pace_enabled{engine="1",reason="fault"} 0
"""
    first, second = parse_metrics(text, 0).values()
    assert (first.pace_s, first.pace_obstacle, first.pace_paused_s) == (0.025, None, 7)
    assert (first.pace_off_s, second.pace_s, second.pace_obstacle) == ({"kv-cache": 2}, None, "fault")


def test_ray_serves_names_are_read_and_its_replicas_kept_apart():
    text = 'ray_vllm_num_requests_running{ReplicaId="x",engine="0"} 3\n'
    text += 'ray_vllm:num_requests_running{ReplicaId="y",engine="0"} 5\n'
    assert {rank: sample.running for rank, sample in parse_metrics(text, 0).items()} == {"x/0": 3, "y/0": 5}
