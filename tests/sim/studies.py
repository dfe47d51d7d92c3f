import msgspec

from perwatt.analysis.summary import summarize
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig


def study_of(gpu="h100-sxm", model="qwen3-8b", flags=None, classes=None, *, nodes=1, load=None, **main):
    command = () if flags is None else ("vllm", "serve", model, *flags.split())
    workload = {name: msgspec.convert(kind, RequestClass) for name, kind in (classes or {"main": main}).items()}
    target = Target(simulate=gpu, model=model, command=command, nodes=nodes)
    return Study(engine=target, workload=workload, **({"duration_s": 10.0, "warmup_s": 2.0} | (load or {})))


def run_of(study, settings=None):
    rig = SimulatedRig(study)
    rig.apply(settings or {})
    return rig.run(study.load)


def summary_of(study, settings=None):
    return summarize(run_of(study, settings))
