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


def test_ray_serves_names_are_read_and_its_replicas_kept_apart():
    text = 'ray_vllm_num_requests_running{ReplicaId="x",engine="0"} 3\n'
    text += 'ray_vllm:num_requests_running{ReplicaId="y",engine="0"} 5\n'
    assert {rank: sample.running for rank, sample in parse_metrics(text, 0).items()} == {"x/0": 3, "y/0": 5}
