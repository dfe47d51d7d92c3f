import io
import json
import socket
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from rich.console import Console

from perwatt.net.http import address_of, call
from perwatt.net.loop import run_to_end
from perwatt.report import watch as view
from perwatt.watch import sources
from perwatt.watch.watcher import Watcher
from tests.standins.dcgm import exporter
from tests.standins.server import scripted
from tests.watch.rounds import GONE, GPU, round_of, scrape
from tests.watch.running import watching


def generate(server, tokens):
    call(address_of(server.url), "/v1/completions", {"model": "scripted", "prompt": "a b", "max_tokens": tokens})


def test_it_counts_through_a_restart_only_reads_and_ends_well_on_sigterm(nvml):
    gpu = nvml.add()
    with ExitStack() as stack:
        with scripted() as first:
            generate(first, 1000)
            watch = stack.enter_context(watching("--url", first.url))
            generate(first, 40)
            watch.until(lambda now: now.get("output_tokens_total") == 40)
        down = watch.until(lambda now: now["engine_up"] == 0)
        assert down["gpu_energy_joules_total"] > 0 and "output_tokens_total" not in down
        with scripted(first.port) as second:
            generate(second, 25)
            watch.until(lambda now: now.get("output_tokens_total") == 65 and now["engine_restarts_total"] == 1)
            gpu.set(lost=1)
            assert "gpu_energy_joules_total" not in watch.until(lambda now: now["gpu_up"] == 0)
    assert watch.url.startswith("http://127.0.0.1:")
    assert (watch.process.returncode, gpu.calls, first.totals["generation_tokens"]) == (0, [], 1040)


def test_a_gpu_that_hangs_stops_neither_the_engines_figures_nor_the_exit(nvml):
    gpu = nvml.add()
    with scripted() as server, watching("--url", server.url) as watch:
        gpu.set(delay_s=1000)
        watch.until(lambda now: now["gpu_up"] == 0)
        generate(server, 9)
        watch.until(lambda now: now["output_tokens_total"] == 9)
    assert watch.process.returncode == 0


def test_a_server_without_metrics_is_told_why(perwatt):
    with scripted(metrics=False) as server:
        flags = ["--port", "0", "--period", "0.1s", "--window", "0.1s", "--duration", "0.3s", "--json"]
        status = json.loads(perwatt("watch", "--url", server.url, *flags).stdout.splitlines()[-1])
    assert (status["kind"], status["output_tokens"], status["findings"][0]["code"]) == ("watch", None, "stats-disabled")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--period 1m", "--window must be"),
        ("--against nowhere", "No such folder"),
        ("--url URL/v1", "twice"),
        ("--port TAKEN", "Can't listen"),
    ],
)
def test_bad_input_is_refused_at_once(perwatt, flags, message):
    with scripted() as server, socket.create_server(("127.0.0.1", 0)) as taken:
        words = flags.replace("URL", server.url).replace("TAKEN", str(taken.getsockname()[1])).split()
        done = perwatt("watch", "--url", server.url, *words)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_live_view_and_a_log_gets_each_change_once(monkeypatch, terminal):
    out = io.StringIO()
    monkeypatch.setattr(
        view, "open_console", lambda: Console(file=out, force_terminal=terminal, width=100, markup=False)
    )
    watcher = Watcher([GPU], ["[red]a"], 5, 10, None)
    with view.watch_view() as show:
        for t_s in range(0, 30, 5):
            scrapes = {"[red]a": GONE if t_s in (10, 15) else scrape(40 * t_s)}
            show(watcher.add(round_of(t_s, scrapes, energy_j=80.0 * t_s, power_w=80)))
    shown = out.getvalue()
    if terminal:
        assert "2.00 J/token, 80.0 W, 40.0 tokens/s" in shown and "here 0 A10" in shown
    else:
        assert shown.splitlines()[1:] == ["[red]a can't be read: nothing listens there.", "Cleared: [red]a is down."]


def test_another_hosts_gpu_comes_from_its_exporter_until_that_stands_still(monkeypatch):
    text = ['DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{UUID="GPU-far"} 5000\n']
    with scripted() as server, exporter(lambda: text[0]) as far:
        watched = sources.Sources([server.url], [], [far.url], 6)
        assert run_to_end(watched.read()).samples["GPU-far"].energy_j == 5
        monkeypatch.setattr(sources, "STALE_S", 1e-9)
        assert run_to_end(watched.read()).samples == {}
        text[0] = text[0].replace("5000", "9000")
        assert run_to_end(watched.read()).samples["GPU-far"].energy_j == 9


def test_of_many_gpus_the_counters_are_read_every_other_round_and_only_those_rounds_give_rates(nvml):
    for _ in range(8):
        nvml.add()
    with scripted() as server:
        watched = sources.Sources([server.url], ["all"], [], 6)
        rounds = [run_to_end(watched.read()) for _ in range(4)]
    read = [(each.counted, {sample.energy_j is not None for sample in each.samples.values()}) for each in rounds]
    assert read == [(True, {True}), (False, {False})] * 2
    watcher = Watcher([GPU], ["a"], 5, 30, None)
    for t_s in range(0, 50, 5):
        reading = {"power_w": 130} if t_s % 10 else {"power_w": 70, "energy_j": 80.0 * t_s}
        status = watcher.add(replace(round_of(t_s, {"a": scrape(40 * t_s)}, **reading), counted=not t_s % 10))
    assert (status.window.joules_per_output_token, status.gpus[0].joules) == (2, 80 * 40 + 100 * 5)
