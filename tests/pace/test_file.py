"""The file as vLLM gets it, against a few stand-in modules that have vLLM's names."""

import asyncio
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
from prometheus_client import REGISTRY

from perwatt.pace import file

CACHE = {"kv_cache_config": SimpleNamespace(num_blocks=1000), "block_size": 16}


@pytest.mark.slow
def test_the_file_loads_with_nothing_but_python(tmp_path):
    (tmp_path / file.NAME).write_text(file.source())
    script = "import sys; sys.path.append('.'); import perwatt_pace; print(perwatt_pace.period_of(25, 0))"
    done = subprocess.run([sys.executable, "-I", "-S", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0.025\n", "")


class Scheduler:
    max_num_running_reqs, max_num_scheduled_tokens, num_spec_tokens = 256, 2048, 0

    def __init__(self, vllm_config, kv_cache_config, block_size):
        pass


class AsyncScheduler(Scheduler):
    pass


@pytest.fixture
def vllm(monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setenv("PERWATT_PACE_MS", "25")
    loaded = ModuleType(file.MODULE)
    exec(file.source(), loaded.__dict__)
    core = SimpleNamespace(_process_engine_step=print)
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(scheduler_cls="perwatt_pace.scheduler", async_scheduling=True),
        parallel_config=SimpleNamespace(data_parallel_size=1, pipeline_parallel_size=1),
        model_config=SimpleNamespace(is_moe=True),
        kv_transfer_config=None,
        ec_transfer_config=None,
    )
    vllm = SimpleNamespace(__version__="0.30.0+cpu", file=loaded, core=core, config=config)
    for name, module in {
        "vllm": vllm,
        "vllm.v1.engine.core": SimpleNamespace(EngineCoreProc=core),
        "vllm.v1.core.sched.scheduler": SimpleNamespace(Scheduler=Scheduler),
        "vllm.v1.core.sched.async_scheduler": SimpleNamespace(AsyncScheduler=AsyncScheduler),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    return vllm


@pytest.mark.parametrize(("asynchronous", "own"), [(True, AsyncScheduler), (False, Scheduler)])
def test_vllm_keeps_its_own_scheduler(vllm, caplog, asynchronous, own):
    vllm.config.scheduler_config.async_scheduling = asynchronous
    assert type(vllm.file.scheduler(vllm_config=vllm.config, **CACHE)) is own
    assert vllm.core._process_engine_step is not print
    assert "on, 25 ms a token for streamed requests" in caplog.text


UNSAFE = {
    "not 0.25.1": lambda vllm, _: setattr(vllm, "__version__", "0.25.1"),
    "not 1.0.0": lambda vllm, _: setattr(vllm, "__version__", "1.0.0"),
    "step together": lambda vllm, _: setattr(vllm.config.parallel_config, "data_parallel_size", 2),
    "pipeline": lambda vllm, _: setattr(vllm.config.parallel_config, "pipeline_parallel_size", 2),
    "connector": lambda vllm, _: setattr(vllm.config, "kv_transfer_config", "LMCache"),
    "another scheduler": lambda vllm, _: setattr(vllm.config.scheduler_config, "scheduler_cls", "theirs.Scheduler"),
    "'25ms'": lambda _, monkeypatch: monkeypatch.setenv("PERWATT_PACE_MS", "25ms"),
    "no attribute": lambda vllm, _: delattr(vllm.config, "parallel_config"),
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_what_is_not_known_to_be_safe_is_logged_and_served_at_full_speed(vllm, caplog, monkeypatch, reason):
    UNSAFE[reason](vllm, monkeypatch)
    assert type(vllm.file.scheduler(vllm_config=vllm.config, **CACHE)) is AsyncScheduler
    assert vllm.core._process_engine_step is print
    assert "off, serving at full speed" in caplog.text
    assert reason in caplog.text


def test_metrics_show_the_pace_only_where_it_is_in_force(vllm):
    served = []

    async def app(scope, _receive, _send):
        served.append(scope)

    def pace_shown():
        scope = {"type": "http", "app": SimpleNamespace(state=SimpleNamespace(vllm_config=vllm.config))}
        asyncio.run(vllm.file.Announce(app)(scope, None, None))
        return REGISTRY.get_sample_value("perwatt_pace_seconds", {"fixed": "false", "unstreamed": "false"})

    vllm.config.parallel_config.pipeline_parallel_size = 2
    assert pace_shown() is None
    vllm.config.parallel_config.pipeline_parallel_size = 1
    assert pace_shown() == 0.025
    assert len(served) == 2
