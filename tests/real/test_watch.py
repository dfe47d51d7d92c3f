"""`perwatt watch` beside real engines, and before a real Prometheus."""

import json
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, start_http_server
from pytest import approx

from perwatt.engines.address import free_port
from perwatt.engines.command import parse_command
from perwatt.net.http import address_of, ask
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.records.watch_status import Rates
from perwatt.rigs.fleet import Fleet
from perwatt.watch.proved import Proved
from perwatt.watch.series import series_of
from perwatt.watch.serve import shipped_file
from perwatt.watch.watcher import Watcher
from tests.real.installed import program
from tests.watch.rounds import GPU, round_of, scrape
from tests.watch.running import eventually, watching

pytestmark = pytest.mark.engines


@contextmanager
def serving(command, port, logs):
    fleet = Fleet(Study(engine=Target(start_timeout_s=600), workload={"main": RequestClass()}), logs)
    try:
        fleet.start_engines([parse_command(command)], port, {})
        yield fleet.front
    finally:
        fleet.stop()


def generate(server, lengths):
    def tokens(length):
        body = {"model": server.model, "prompt": "Once upon", "max_tokens": length, "ignore_eos": True}
        return ask(address_of(server.url), "/v1/completions", body, timeout_s=300)["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(lengths)) as pool:
        return sum(pool.map(tokens, lengths))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("engine", ["llama", "vllm"])
def test_tokens_and_joules_stay_right_through_a_restart(request, nvml, tmp_path, monkeypatch, engine):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = request.getfixturevalue(f"{engine}_command")
    command = [*command, "--metrics", "--parallel", "8", "--threads", "1"] if engine == "llama" else command
    gpu, port = nvml.add(draw_w=130), free_port()
    with ExitStack() as stack:
        with serving(command, port, tmp_path / "first") as server:
            watch = stack.enter_context(watching("--url", server.url, "--gpus", "0", period="0.25s", window="2s"))
            first_j, began_s = next_round(watch)
            sent = generate(server, range(40, 56))
            watch.until(lambda now: now.get("output_tokens_total", 0) >= sent)
        watch.until(lambda now: now["engine_up"] == 0)
        gpu.set(draw_w=70)
        changed_s = time.monotonic()
        with serving(command, port, tmp_path / "second") as server:
            sent += generate(server, range(45, 61))  # more than before, so that the counter need not be seen to fall
            time.sleep(max(1, began_s + 40 - time.monotonic()))
            last_j, ended_s = next_round(watch)
            figures = watch.figures()
    truth_j = 130 * (changed_s - began_s) + 70 * (ended_s - changed_s)
    print(f"{engine}: {figures['output_tokens_total']:.0f} of {sent} tokens, {last_j - first_j:.0f} of {truth_j:.0f} J")
    assert figures["engine_restarts_total"] == 1
    assert (figures["output_tokens_total"], last_j - first_j) == approx((sent, truth_j), rel=0.01)


def next_round(watch):
    """The joules of the next round, and about when it was taken."""
    before = watch.figures()["gpu_energy_joules_total"]
    return watch.until(lambda now: now["gpu_energy_joules_total"] > before)["gpu_energy_joules_total"], time.monotonic()


@pytest.fixture
def statuses():
    """A deployment that has every series: it has drifted, queues, and saves energy."""
    level = Rates(seconds=60, power_w=100, prompt_tokens_per_s=900, output_tokens_per_s=300, prompt_tokens=90)
    proved = Proved(levels=[level], baseline=[replace(level, power_w=140)], gpus=1, pace_s=0.025)
    watcher = Watcher([GPU], ["a"], 5, 10, proved)

    def after(t):
        counts = {"prompt_tokens": 900 * t, "finished": 4 * t, "first_tokens": 4 * t, "ttft_total_s": t}
        engine = scrape(300 * t, t, decode_total_s=3 * t, waiting=30, kv_usage=0.1, pace_s=0.01, **counts)
        return watcher.add(round_of(t, {"a": engine}, energy_j=100.0 * t, power_w=100, sm_clock_mhz=1695))

    for t_s in range(0, 100, 5):
        after(t_s)
    return map(after, range(100, 10**6, 5))


def promtool(*words, **how):
    done = subprocess.run([program("promtool", "prometheus"), *words], capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stdout + done.stderr


def test_prometheus_takes_the_series_and_the_rules_and_answers_every_query_of_the_dashboard(statuses, tmp_path):
    class Collector:
        def collect(self):
            return series_of(next(statuses))

    registry, port = CollectorRegistry(), free_port()
    registry.register(Collector())
    server, _ = start_http_server(0, "127.0.0.1", registry)
    (tmp_path / "alerts.yaml").write_text(shipped_file("alerts"))
    job = {"job_name": "perwatt", "static_configs": [{"targets": [f"127.0.0.1:{server.server_port}"]}]}
    every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": every, "rule_files": ["alerts.yaml"], "scrape_configs": [job]})
    )

    def answer(query):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}") as reply:
                return json.load(reply)["data"]["result"]
        except OSError:
            return []

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen([program("prometheus", "prometheus"), *flags], cwd=tmp_path) as prometheus:
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/metrics") as reply:
                promtool("check", "metrics", input=reply.read().decode())
            promtool("check", "rules", tmp_path / "alerts.yaml")
            eventually(lambda: answer("count_over_time(perwatt_engine_up[1m]) > 2"))
            for target in (t for panel in json.loads(shipped_file("dashboard"))["panels"] for t in panel["targets"]):
                query = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
                assert answer(query.replace("$__range", "1h")), query
            alerts = {each["metric"]["alertname"] for each in answer("ALERTS")}
            assert {"PerwattRecipeNotInForce", "PerwattTuneAgain", "PerwattProblem"} <= alerts
        finally:
            prometheus.terminate()
            server.shutdown()
            server.server_close()
