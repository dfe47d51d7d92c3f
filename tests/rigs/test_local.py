"""The local rig against stand-in engines, in this process."""

import os
import shlex
import socket
import threading

import pytest

from perwatt.analysis.summary import summarize
from perwatt.client.once import try_request
from perwatt.client.server import probe
from perwatt.engines.address import free_port
from perwatt.records.errors import Crashed, InputError, OutOfTime
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs import fleet, guards
from perwatt.rigs.choose import open_rig
from perwatt.router.config import backend_url
from tests.standins import docker
from tests.standins.engine import starts
from tests.standins.server import Fault, scripted
from tests.waiting import gone, wait_until

WORKLOAD = {"main": RequestClass(concurrency=2, prompt_tokens=20, output_tokens=4)}
LOAD = Study(engine=Target(), workload=WORKLOAD, requests=16, warmup_s=0, stall_s=1).load


@pytest.fixture
def rig_for(tmp_path, standins):
    def opened(command="", url=None, tuning=True, start_timeout_s=60, **keys):
        target = Target(command=tuple(shlex.split(command)), url=url, start_timeout_s=start_timeout_s)
        study = Study(engine=target, workload=WORKLOAD, requests=16, **keys)
        return open_rig(study, tmp_path / "out", tuning=tuning, say=print)

    yield opened
    assert all(gone(start["pid"]) and gone(start["child"]) for start in starts(standins))


@pytest.mark.parametrize(
    ("command", "knob", "flag"),
    [
        ("vllm serve M --host 0.0.0.0 --max-num-seqs=4", "engine.max-num-seqs", "--max-num-seqs"),
        ("llama-server -m M --host 0.0.0.0 -np 4", "engine.parallel", "--parallel"),
        ("sglang serve --model-path M --host 0.0.0.0", "engine.max-running-requests", "--max-running-requests"),
    ],
)
def test_each_engine_is_started_on_loopback_with_its_settings_and_measured(rig_for, standins, command, knob, flag):
    with rig_for(command) as rig:
        rig.apply({knob: 1, "env.KNOB_A": 7})
        summary = summarize(rig.run(LOAD))
    ((args, env),) = [(start["args"], start["env"]) for start in starts(standins)]
    assert (args[args.index(flag) + 1], args[args.index("--host") + 1], env) == ("1", "127.0.0.1", {"KNOB_A": "7"})
    assert not {"0.0.0.0", "4", "--max-num-seqs=4"} & set(args)
    assert (summary.requests.ok, summary.prompt_tokens, summary.output_tokens, summary.energy) == (16, 320, 64, None)


def test_only_a_knob_that_needs_it_restarts_the_engine_and_each_start_keeps_its_log(rig_for, standins, tmp_path):
    with rig_for("vllm serve M") as rig:
        rig.apply({})
        rig.apply({"client.main.priority": "high"})
        assert rig.run(LOAD).load.classes["main"].fields == {"priority": -1}
        assert len(starts(standins)) == 1
        rig.apply({}, fresh_start=True)
        assert gone(starts(standins)[0]["pid"])
    logs = sorted((tmp_path / "out" / "logs").iterdir())
    assert [(log.name, "non-default args" in log.read_text()) for log in logs] == [
        ("001-engine.log", True),
        ("002-engine.log", True),
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engine.swap-space": 0}, r"status 2 while starting: unrecognized .*\n--swap-space was removed in vLLM 0.18"),
        ({"engine.fault": "die-on-request"}, "status 1 while starting: torch.OutOfMemoryError: CUDA out of memory"),
        ({"engine.fault": "refuse-requests"}, "fails every request .*the kernel is missing"),
        ({"engine.fault": "die-under-load"}, "status 1 under load: torch.OutOfMemoryError"),
        ({"engine.fault": "freeze-under-load"}, "stopped answering under load"),
    ],
)
def test_a_setting_that_fails_is_a_crash_with_its_cause_and_the_rig_goes_on(rig_for, settings, cause):
    with rig_for("vllm serve M", stall_s=3) as rig:
        with pytest.raises(Crashed, match=cause):
            rig.apply(settings)
            rig.run(LOAD)
        rig.apply({})
        assert rig.generate([[{"role": "user", "content": "hi"}]], {"max_tokens": 2}) == [" w0 w1"]


def test_a_start_that_hangs_is_a_crash_unless_the_budget_ends_first(rig_for, monkeypatch):
    with rig_for("vllm serve M --fault hang", start_timeout_s=0.5) as rig:
        with pytest.raises(Crashed, match="not ready after 500 ms"):
            rig.apply({})
        rig.set_deadline(rig.now_s())
        with pytest.raises(OutOfTime):
            rig.apply({})
    monkeypatch.setattr(fleet, "LEAST_SILENCE_S", 0.1)
    monkeypatch.setattr(fleet, "SILENCE_FACTOR", 1)
    with rig_for("vllm serve M") as rig:
        rig.apply({})
        with pytest.raises(Crashed, match="hung while starting"):
            rig.apply({"engine.fault": "hang"})


def test_a_named_port_is_used_unless_it_already_answers(rig_for, standins):
    with socket.create_server(("127.0.0.1", 0)) as production:
        port = production.getsockname()[1]
        for command in (f"vllm serve M --port {port}", f"docker run -p {port}:8000 vllm/x M"):
            with pytest.raises(InputError, match=f"port {port} already answers"), rig_for(command) as rig:
                rig.apply({})
    assert starts(standins) == []
    assert not (standins / "docker.jsonl").exists()
    with rig_for(f"vllm serve M --port {port}") as rig:
        rig.apply({})
        assert probe(f"http://127.0.0.1:{port}").model == "scripted"


def test_a_container_has_its_own_name_no_restart_policy_and_is_removed_by_its_id(rig_for, standins):
    port = free_port()
    command = f"docker run -dit --name prod --restart always -p {port}:8000 -p 9:9 -e KNOB_A=1 vllm/x:v0.31.0 M"
    with rig_for(command) as rig:
        assert rig.facts.version == "0.31.0"
        rig.apply({"engine.max-num-seqs": 2, "env.KNOB_A": 2})
        assert summarize(rig.run(LOAD)).requests.ok == 16
    run, *_, removal = docker.calls(standins)
    name = run[run.index("--name") + 1]
    assert name.startswith("perwatt-")
    assert shlex.join(run) == (
        f"run -e KNOB_A=2 -p 127.0.0.1:{port}:8000 -d --name {name} vllm/x:v0.31.0 M "
        "--max-num-seqs 2 --host 0.0.0.0 --port 8000"
    )
    (removed,) = standins.glob("removed-container-*")
    assert removal == ["rm", "-f", removed.name.removeprefix("removed-container-")]
    wait_until(lambda: gone(starts(standins)[0]["pid"]))


@pytest.mark.parametrize(
    ("command", "cause"),
    [("vllm/missing M", "status 125 .*pull access denied"), ("vllm/x M --bad", "status 2 .*unrecognized arguments")],
)
def test_a_container_that_fails_gives_its_cause_and_is_not_left(rig_for, standins, command, cause):
    with rig_for(f"docker run --rm {command}") as rig, pytest.raises(Crashed, match=cause):
        rig.apply({})
    assert list(standins.glob("container-*")) == []
    for start in starts(standins):
        wait_until(lambda start=start: gone(start["child"]))


def test_replicas_start_one_at_a_time_behind_the_router(rig_for, standins, nvml):
    nvml.add()
    with rig_for("vllm serve M --gpu-memory-utilization 0.8") as rig:
        rig.apply({"layout.replicas": 2, "router.policy": "round-robin"})
        run = rig.run(LOAD)
        rig.apply({"layout.replicas": 2, "router.window": "1ms"})
    assert [s["args"][s["args"].index("--gpu-memory-utilization") + 1] for s in starts(standins)] == ["0.4", "0.4"]
    assert summarize(run).requests.ok == 16
    assert [h.samples[-1].finished - h.samples[0].finished for h in run.engines] == [8, 8]


@pytest.fixture
def busy_server():
    with scripted(
        script=lambda seen: Fault(stall_after=0) if len(server.requests) == 1 and seen.raw else None
    ) as server:
        other = threading.Thread(target=try_request, args=(probe(server.url),), daemon=True)
        other.start()
        wait_until(lambda: server.running)
        server.options.script = None
        yield server


def test_tune_refuses_a_busy_server_before_any_request_unless_allowed(rig_for, busy_server):
    with pytest.raises(InputError, match="--allow-live"), rig_for(url=busy_server.url) as rig:
        rig.apply({})
    assert len(busy_server.requests) == 1
    for keys in ({"allow_live": True}, {"tuning": False}):
        with rig_for(url=busy_server.url, **keys) as rig:
            rig.apply({})
            assert rig.facts.notes[0].code == "server-busy"


def test_a_server_that_we_did_not_start_is_only_read_and_sent_requests(rig_for, monkeypatch):
    monkeypatch.setattr(guards, "WATCH_S", 0)
    with scripted() as server:
        with rig_for(url=f"{server.url}/v1") as rig:
            rig.apply({})
            rig.run(LOAD)
            rig.apply({}, fresh_start=True)
        assert {seen.path for seen in server.others if seen.method != "GET"} <= {"/tokenize"}
        assert try_request(probe(server.url)) is None


@pytest.mark.parametrize(
    ("command", "knobs", "message"),
    [
        ("vllm serve M", {"engine.max-num-seq": [1]}, 'Did you mean "engine.max-num-seqs"'),
        ("vllm serve M", {"engine.port": [1]}, "always listens on loopback"),
        ("vllm serve M", {"engine.tp": [1], "layout.tensor-parallel": [2]}, "both set --tensor-parallel-size"),
        ("vllm serve M", {"gpu.power-limit": [100]}, "no NVIDIA GPU"),
        ("llama-server", {"client.main.priority": ["high"]}, "no request priority"),
        ("sudo vllm serve M", {}, "Put sudo before perwatt"),
        (f"{os.devnull}/vllm serve M", {}, "Can't find the program"),
    ],
)
def test_what_a_rig_cannot_do_is_refused_before_anything_starts(rig_for, standins, command, knobs, message):
    with pytest.raises(InputError, match=message), rig_for(command, knobs=knobs):
        pass
    assert starts(standins) == []


def test_a_layout_wider_than_the_gpus_is_refused_before_anything_starts(rig_for, nvml):
    nvml.add()
    knobs = {"layout.tensor-parallel": ["default", 2]}
    with pytest.raises(InputError, match="the engine may use 1"), rig_for("vllm serve M", knobs=knobs):
        pass


def test_a_running_server_permits_no_knob_that_needs_a_restart(rig_for):
    with scripted() as server:
        with pytest.raises(InputError, match="needs a restart"), rig_for(url=server.url, knobs={"env.A": [1]}):
            pass
        with rig_for(url=server.url) as rig:
            assert rig.facts.permitted == ("router.*", "client.*")


@pytest.mark.parametrize("path", ["/v1", "/v1/chat/completions", "/metrics"])
def test_the_router_can_stand_before_a_url_pasted_with_its_endpoint(rig_for, path):
    with scripted() as server, rig_for(url=server.url + path) as rig:
        assert "router.*" in rig.facts.permitted
        assert backend_url(server.url + path) == server.url


@pytest.mark.parametrize("form", ["http://me:hunter22@{}", "http://{}/?key=hunter22"])
def test_no_router_is_put_before_a_url_that_it_would_not_take(rig_for, form):
    with scripted() as server, rig_for(url=form.format(server.url.partition("//")[2])) as rig:
        assert "router.*" not in rig.facts.permitted
        with pytest.raises(InputError, match="can't stand before") as refusal:
            rig.check("router.policy", ["length"])
    assert "hunter22" not in str(refusal.value)
