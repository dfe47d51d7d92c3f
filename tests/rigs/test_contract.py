"""What every rig does with every family of knobs: a family that it permits takes effect, and any other is refused."""

from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import pairwise

import pytest

from perwatt.analysis.summary import summarize
from perwatt.knobs.families import FAMILIES, family_of, needs_restart
from perwatt.records.errors import InputError, OutOfTime
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs import gpu_waits as gpu_waits
from perwatt.rigs import guards
from perwatt.rigs.choose import open_rig
from tests.standins.cluster import ray_cluster
from tests.standins.engine import starts
from tests.standins.server import scripted

STREAMS = 4
WORKLOAD = {"main": RequestClass(concurrency=STREAMS, prompt_tokens=20, output_tokens=8)}
COMMAND = ("vllm", "serve", "qwen3-0.6b", "--token-s", "0.02", "--max-model-len", "1024")


def in_turn(bed, run):
    """No request got a token while another was still getting its own."""
    spans = sorted((request.first_token_s, request.last_token_s) for request in run.requests)
    return all(later[0] >= earlier[1] for earlier, later in pairwise(spans))


def paced(bed, run):
    if bed.kind == "simulated":
        return summarize(run).tpot_s.p50 > 0.05
    return starts(bed.standins)[-1]["env"].get("PERWATT_PACE_MS") == "100"  # the stand-in never rests


# For each family: a knob, a value, and how it shows. A new family needs its row.
CASES = {
    "engine": ("engine.max-num-seqs", 1, in_turn),
    "env": ("env.KNOB_A", 7, lambda bed, run: starts(bed.standins)[-1]["env"].get("KNOB_A") == "7"),
    "layout": ("layout.replicas", 2, lambda bed, run: len(run.engines) == 2),
    "gpu": ("gpu.power-limit", 110, lambda bed, run: run.gpus[0].info.power_limit_w == 110),
    "router": ("router.max-in-flight", 1, in_turn),
    "client": ("client.main.concurrency", 1, in_turn),
    "pace": ("pace.tpot", "100ms", paced),
}
REFUSED = {"local": set(), "ray": set(), "running": {"engine", "env", "layout", "pace"}, "simulated": {"env"}}


class Bed:
    """One kind of rig, on one A10 or its stand-in."""

    def __init__(self, kind, target, folder, standins, ray=None):
        self.kind, self.standins, self._folder = kind, standins, folder
        keys = {"requests": STREAMS, "warmup_s": 0, "settle_s": 0, "gpu_control": True, "ray": ray}
        self.study = Study(engine=target, workload=WORKLOAD, **keys)

    def open(self):
        return open_rig(self.study, self._folder, tuning=True, say=print)

    def restarts(self, rig, settings, **keys):
        count = rig.now_s if self.kind == "simulated" else lambda: len(starts(self.standins))
        before = count()
        rig.apply(settings, **keys)
        return count() > before


@contextmanager
def target_of(kind):
    if kind == "running":
        with scripted(token_s=0.02) as server:
            yield Target(url=server.url), None
    elif kind == "ray":
        with ray_cluster(gpus=1, envs=[{}]) as cluster:
            yield Target(command=COMMAND), cluster.address
    else:
        yield Target(command=COMMAND, simulate="a10" if kind == "simulated" else None), None


@pytest.fixture(params=["simulated", "local", "running", pytest.param("ray", marks=pytest.mark.cluster)])
def bed(request, standins, nvml, tmp_path, monkeypatch):
    monkeypatch.setenv("ANY_FLAG", "1")
    monkeypatch.setattr(gpu_waits, "IDLE_S", 0.01)
    monkeypatch.setattr(gpu_waits, "IDLE_PATIENCE_S", 0)
    monkeypatch.setattr(guards, "WATCH_S", 0)
    gpu = nvml.add()
    with target_of(request.param) as (target, ray):
        yield Bed(request.param, target, tmp_path / "out", standins, ray)
    assert gpu.state == (140, 0)


def test_every_family_has_a_case():
    assert {name: family_of(knob).name for name, (knob, _, _) in CASES.items()} == {name: name for name in FAMILIES}


@pytest.mark.parametrize("family", CASES)
def test_a_permitted_knob_takes_effect_until_the_next_settings_and_any_other_is_refused(bed, family):
    knob, value, shows = CASES[family]
    with bed.open() as rig:
        assert any(fnmatchcase(knob, pattern) for pattern in rig.facts.permitted) == (family not in REFUSED[bed.kind])
        if family in REFUSED[bed.kind]:
            with pytest.raises(InputError, match=knob):
                rig.check(knob, [value])
            return
        rig.check(knob, ["default", value])
        assert starts(bed.standins) == []
        rig.apply({knob: value})
        assert not bed.restarts(rig, {knob: value})
        run = rig.run(bed.study.load)
        assert shows(bed, run)
        assert (summarize(run).requests.ok, summarize(run).output_tokens) == (STREAMS, 8 * STREAMS)
        assert bed.restarts(rig, {knob: "default"}) == (needs_restart(knob) or family == "pace")
        assert not shows(bed, rig.run(bed.study.load))


def test_an_unknown_family_is_an_error_and_the_rig_keeps_its_other_promises(bed):
    with bed.open() as rig:
        with pytest.raises(InputError, match="There is no knob"):
            rig.check("cooling.fan", [1])
        with pytest.raises(InputError, match="There is no knob"):
            rig.apply({"cooling.fan": 1})
        assert starts(bed.standins) == []
        rig.apply({})
        assert bed.restarts(rig, {}, fresh_start=True) == (bed.kind != "running")
        rig.rest()
        assert bed.restarts(rig, {}) == (bed.kind != "running")
        if bed.kind != "running":
            rig.set_deadline(rig.now_s())
            with pytest.raises(OutOfTime):
                rig.apply({}, fresh_start=True)
