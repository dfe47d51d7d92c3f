import json
import signal
import subprocess
import sys

import pytest

from perwatt.records.errors import InputError
from perwatt.router.config import RouterConfig, router_yaml
from perwatt.router.serve import serve
from tests.router.harness import chat, connect, metric, start, until
from tests.standins.server import scripted


def refuses_connections(url):
    try:
        connect(url).close()
    except ConnectionError:
        return True
    return False


def test_a_recipe_runs_as_written_and_sigterm_lets_running_and_queued_requests_finish(tmp_path):
    with scripted(slots=0) as server:
        settings = {"router.window": "3ms", "router.max-in-flight": 1}
        (file := tmp_path / "router.yaml").write_text(router_yaml(settings, [server.url], "127.0.0.1", 0))
        with subprocess.Popen(
            [sys.executable, "-m", "perwatt", "route", file, "--json"], stdout=subprocess.PIPE
        ) as cli:
            try:
                url = json.loads(cli.stdout.readline())["url"]
                clients, idle = [start(url, chat(stream=True)) for _ in range(2)], connect(url)
                until(lambda: metric(url, "waiting") == 1 and server.waiting == 1)
                cli.send_signal(signal.SIGTERM)
                until(lambda: refuses_connections(url))
                server.options.slots = 1
                server.loop.call_soon_threadsafe(server.admit)
                assert all(client.getresponse().read().endswith(b"[DONE]\n\n") for client in clients)
                assert (cli.wait(30), idle.recv(1)) == (0, b"")
            finally:
                cli.kill()


def test_a_port_in_use_is_bad_input(monkeypatch):
    monkeypatch.setattr("perwatt.router.serve.ENDING", ())
    with scripted() as server, pytest.raises(InputError, match="is in use"):
        serve(RouterConfig(backends=(server.url,), port=server.port), print)
