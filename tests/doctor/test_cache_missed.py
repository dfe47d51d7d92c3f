import pytest

from perwatt.analysis.summary import summarize
from perwatt.doctor.diagnose import diagnose
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.own_run import run_evidence
from perwatt.records.engine import EngineHistory, EngineSample
from perwatt.records.load import Load, RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig
from perwatt.workload.sharing import repeated_share


def severities(evidence):
    return [finding.severity for finding in diagnose([evidence])[0] if finding.code == "cache-missed"]


def test_the_repeated_share_counts_each_start_from_its_second_use():
    load = Load(classes={"a": RequestClass(prompt_tokens=100, output_tokens=50, turns=2)})
    assert repeated_share(load, {"a": 10}) == 100 / 350  # the reply is new to the prompts


@pytest.mark.parametrize(
    ("policy", "turns", "expected"), [("least-load", 5, ["problem"]), ("affinity", 5, []), ("least-load", 1, [])]
)
def test_conversations_that_change_replica_are_found(policy, turns, expected):
    kind = RequestClass(rate=10, turns=turns, think_time_s=0.3, prompt_tokens=500, output_tokens=8)
    study = Study(
        engine=Target(simulate="h100-sxm:4", model="qwen3-8b"), workload={"a": kind}, duration_s=8, warmup_s=0
    )
    rig, settings = SimulatedRig(study), {"layout.tensor-parallel": 1, "layout.replicas": 4, "router.policy": policy}
    rig.apply(settings)
    run = rig.run(study.load)
    assert severities(run_evidence(run, summarize(run), rig.facts, settings)) == expected


@pytest.mark.parametrize(
    ("replicas", "hits", "finished", "expected"),
    [(2, 1e5, 200, ["note"]), (1, 1e5, 200, []), (2, 6e5, 200, []), (2, 1e5, 5000, [])],
)
def test_metrics_alone_give_only_a_note_and_only_for_long_prompts(replicas, hits, finished, expected):
    sample = EngineSample(t_s=0, running=1, cache_hits=hits, cache_queries=1e6, finished=finished)
    engines = [EngineHistory(name=str(number), samples=[sample]) for number in range(replicas)]
    assert severities(Evidence(engines=engines)) == expected
