"""The library reads its variables once, so each case is a process of its own, with a small hub on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.hardware.test_models import config

pytestmark = pytest.mark.slow
FILES = {"/lab/house-model/resolve/main/config.json": json.dumps(config("llama-3.2-1b")).encode()}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = FILES.get(self.path, b"")
        self.send_response(200 if body else 403 if "gated" in self.path else 404)
        if not body:
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "EntryNotFound")
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def bench(perwatt, tmp_path):
    def run(model, offline="0"):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hf")}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "HF_HUB_OFFLINE": offline, "HF_TOKEN": ""}
        return perwatt("bench", "--simulate", "l4", "--requests", 2, "--json", "--", "vllm", "serve", model, env=env)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield run
        hub.shutdown()


def test_a_config_is_fetched_once_and_then_works_offline(bench):
    refused = bench("lab/house-model", offline="1")
    assert refused.returncode == 2
    assert "can't be reached" in " ".join(refused.stderr.split())
    assert "--model" in refused.stderr
    for offline in "01":
        assert json.loads(bench("lab/house-model", offline).stdout)["requests"]["ok"] == 2


def test_a_gated_model_names_the_token(bench):
    assert "HF_TOKEN" in bench("lab/gated").stderr
