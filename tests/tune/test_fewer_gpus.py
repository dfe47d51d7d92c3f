from perwatt.records.load import RequestClass
from perwatt.records.metric import Metric
from perwatt.records.study import Study, Target
from perwatt.tune.bill import freed_gpus
from perwatt.tune.catalogue.choose_knobs import choose_knobs
from tests.tune.plans import A10, H100, rig

RANKS, WIDTH = "engine.data-parallel-size", "layout.tensor-parallel"


def guesses(facts, goal="energy", **load):
    study = Study(engine=Target(command=facts.command), workload={"main": RequestClass(**load or {"rate": 4})})
    return choose_knobs(study, facts, Metric.parse(goal)).companions


def test_half_and_a_quarter_of_the_ranks_are_the_first_restarts():
    facts = rig("vllm serve Qwen/Qwen3-8B --data-parallel-size 8", [H100] * 8)
    assert guesses(facts)[:2] == [{RANKS: 4}, {RANKS: 2}]
    assert [gpu.uuid for gpu in freed_gpus(facts, {RANKS: 6})] == ["GPU-6", "GPU-7"]


def test_less_tensor_parallelism_is_proposed_as_far_as_the_model_fits():
    small = rig("vllm serve Qwen/Qwen3-8B --tensor-parallel-size 4", [H100] * 4)
    assert guesses(small)[:2] == [{WIDTH: 1}, {WIDTH: 1, "layout.replicas": 2}]
    assert len(freed_gpus(small, {WIDTH: 1, "layout.replicas": 2})) == 2
    assert guesses(rig("vllm serve Qwen/Qwen3-32B --tensor-parallel-size 8", [A10] * 8))[0] == {WIDTH: 4}


def test_a_hybrid_model_gets_a_batch_that_its_cache_holds_on_fewer_gpus():
    command = "vllm serve Qwen/Qwen3.5-27B --tensor-parallel-size 2"
    assert guesses(rig(command, [H100] * 2))[0] == {WIDTH: 1, "engine.max-num-seqs": 256}
    assert guesses(rig(f"{command} --max-num-seqs 64", [H100] * 2))[0] == {WIDTH: 1}


def test_gpus_are_not_taken_from_a_closed_loop_or_from_another_goal():
    facts = rig("vllm serve Qwen/Qwen3-8B --data-parallel-size 4", [H100] * 4)
    assert not any(RANKS in guess for guess in [*guesses(facts, concurrency=64), *guesses(facts, "ttft_p95")])
