"""The files as vLLM gets them, against a few stand-in modules that have vLLM's names."""

import ast
import queue
import subprocess
import sys
from collections import Counter
from types import ModuleType, SimpleNamespace

import prometheus_client
import pytest
from prometheus_client.multiprocess import MultiProcessCollector

from perwatt.pace import file
from tests.standins import vllm_loop


@pytest.mark.slow
def test_the_plugins_are_found_and_load_with_nothing_but_python(tmp_path):
    for name, text in file.plugin_files().items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    script = """
import sys; sys.path.append('.')
from importlib.metadata import entry_points
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    (plugin,) = entry_points(group=group)
    print(plugin.dist.name, plugin.load()())
"""
    done = subprocess.run([sys.executable, "-I", "-S", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("perwatt_pace None\n" * 2, "")


def test_no_two_parts_of_the_file_define_one_name():
    nodes = ast.parse(file.source()).body
    names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


class Scheduler(vllm_loop.Scheduler):
    __module__ = "vllm.v1.core.sched.scheduler"
    max_num_running_reqs, max_num_scheduled_tokens, num_spec_tokens = 256, 2048, 0


def module(name, *classes):
    made = ModuleType(name)
    for each in classes:
        each.__module__ = name
        setattr(made, each.__name__, each)
    return made


@pytest.fixture
def vllm(monkeypatch, tmp_path):
    """`start()` loads the plugin, runs the engine's loop, and returns what /metrics shows of pacing."""

    class EngineCoreProc:
        scheduler, batch_queue, input_queue, steps = Scheduler(), None, queue.Queue(), 0
        vllm_config = SimpleNamespace(
            scheduler_config=SimpleNamespace(),
            parallel_config=SimpleNamespace(data_parallel_size=1, pipeline_parallel_size=1),
            model_config=SimpleNamespace(is_moe=True, runner_type="generate"),
            cache_config=SimpleNamespace(kv_cache_size_tokens=100_000),
            **dict.fromkeys(["kv_transfer_config", "ec_transfer_config", "lora_config"]),
        )

        def is_running(self):
            return True

        def is_scheduler_paused(self):
            return False

        def run_busy_loop(self):
            self._process_engine_step()

        def _process_engine_step(self):
            self.steps += 1

    class ChatRequest(SimpleNamespace):
        def to_sampling_params(self):
            return SimpleNamespace(extra_args={"mine": 1})

    request = ["sampling_params", "max_tokens", "lora_request", "is_finished", "is_prefill_chunk"]
    request += ["num_output_tokens", "num_output_placeholders", "arrival_time"]
    vllm = SimpleNamespace(__version__="0.30.0+cpu", engine=EngineCoreProc(), config=EngineCoreProc.vllm_config)
    vllm.ChatRequest, vllm.Request = ChatRequest, type("Request", (Scheduler,), dict.fromkeys(request))
    sampling = type("SamplingParams", (Scheduler,), dict.fromkeys(["output_kind", "extra_args"]))
    for each in (
        module("vllm.v1.engine.core", EngineCoreProc),
        module("vllm.entrypoints.openai.chat_completion.protocol", ChatRequest),
        module("vllm.v1.request", vllm.Request),
        module("vllm.sampling_params", sampling),
    ):
        monkeypatch.setitem(sys.modules, each.__name__, each)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    monkeypatch.setenv("PERWATT_PACE_MS", "25")
    monkeypatch.setenv("PERWATT_PACE_SHARED_FOLDER", str(tmp_path))
    loaded = ModuleType(file.MODULE)
    exec(file.source(), loaded.__dict__)
    loaded.Updater._run = loaded.Updater.update
    loaded.threading = SimpleNamespace(Thread=lambda target, **_: SimpleNamespace(start=target))

    def start():
        loaded.register_vllm()
        vllm.engine.run_busy_loop()
        assert vllm.engine.steps == 1
        samples = [sample for family in prometheus_client.REGISTRY.collect() for sample in family.samples]
        assert samples == [s for family in MultiProcessCollector(None, str(tmp_path)).collect() for s in family.samples]
        return {(sample.name, sample.labels.get("reason")): sample.value for sample in samples}

    vllm.start = start
    return vllm


@pytest.mark.parametrize("version", ["0.26.0", "0.99.0", "3.0.0", "0.0.0.dev1+g1"])
def test_any_release_that_has_what_pacing_uses_is_paced(vllm, version):
    vllm.__version__ = version
    shown = vllm.start()
    assert (shown["perwatt_pace_enabled", ""], shown["perwatt_pace_seconds", None]) == (1, 0.025)


def test_the_metric_shows_the_control_files_pace(vllm, monkeypatch, tmp_path):
    (tmp_path / "pace.json").write_text('{"tpot_ms": 40, "expires": 1e12}')
    monkeypatch.setenv("PERWATT_PACE_CONTROL", str(tmp_path / "pace.json"))
    assert vllm.start()["perwatt_pace_seconds", None] == 0.04


UNSAFE = [
    ("old-version", lambda vllm, _: setattr(vllm, "__version__", "0.25.1")),
    ("data-parallel", lambda vllm, _: setattr(vllm.config.parallel_config, "data_parallel_size", 2)),
    ("pipeline-parallel", lambda vllm, _: setattr(vllm.config.parallel_config, "pipeline_parallel_size", 2)),
    ("connector", lambda vllm, _: setattr(vllm.config, "kv_transfer_config", "LMCache")),
    ("pooling", lambda vllm, _: setattr(vllm.config.model_config, "runner_type", "pooling")),
    ("admission-limit", lambda vllm, _: setattr(vllm.config.scheduler_config, "max_num_queued_reqs", 4)),
    ("other-scheduler", lambda vllm, _: setattr(vllm.engine, "scheduler", type("Theirs", (Scheduler,), {})())),
    ("rust-front-end", lambda _, monkeypatch: monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")),
    ("bad-option", lambda _, monkeypatch: monkeypatch.setenv("PERWATT_PACE_MS", "25ms")),
    ("self-check", lambda vllm, _: delattr(vllm.config, "parallel_config")),
    ("self-check", lambda vllm, _: delattr(vllm.Request, "is_prefill_chunk")),
    ("self-check", lambda vllm, _: setattr(vllm.engine, "input_queue", queue.SimpleQueue())),
]


@pytest.mark.parametrize(("reason", "change"), UNSAFE)
def test_an_unsafe_server_runs_at_full_speed_and_never_says_on(vllm, caplog, monkeypatch, reason, change):
    caplog.set_level("INFO")
    change(vllm, monkeypatch)
    shown = vllm.start()
    assert {key: value for key, value in shown.items() if not key[0].endswith("_total")} == {
        ("perwatt_pace_enabled", reason): 0
    }
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_the_api_server_tells_the_core_which_requests_offer_tools(vllm):
    vllm.start()
    marked = [vllm.ChatRequest(tools=tools).to_sampling_params().extra_args for tools in (None, [], ["search"])]
    assert marked == [{"mine": 1}, {"mine": 1}, {"mine": 1, "perwatt_tools": 1}]
