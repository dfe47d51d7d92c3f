"""A recipe's serve.sh with speculation and a pace, on real vLLM."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from perwatt.client.metrics import scrape
from perwatt.deploy.deployment import deployment_of
from perwatt.deploy.write.serve_script import serve_sh
from perwatt.engines.address import free_port, port_in_use
from perwatt.host.files import write_file
from perwatt.pace.rule import PROMPT_MEMORY_S
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Target
from tests.real.installed import MODEL
from tests.waiting import wait_until

pytestmark = pytest.mark.engines
PACE_S = 0.3
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
REPETITIVE = "red green blue yellow " * 6


@pytest.fixture(scope="module")
def served(vllm_command, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("recipe"), free_port()
    target = Target(command=(*vllm_command, "--host", "127.0.0.1", "--port", str(port)))
    settings = {"engine.speculative-config": json.dumps(NGRAM), "pace.tpot": f"{PACE_S}s"}
    for name, text in serve_sh(deployment_of(target, RigFacts(engine="vllm"), settings), target).items():
        write_file(folder / name, text)
    with (folder / "log").open("w") as log:
        script = subprocess.Popen(["sh", folder / "serve.sh"], stdout=log, stderr=log, start_new_session=True)
    try:
        wait_until(lambda: script.poll() is not None or "startup complete" in (folder / "log").read_text(), 600)
        assert port_in_use(port), (folder / "log").read_text()
        script.url = f"http://127.0.0.1:{port}"
        stream(script.url, 8, pace_ms=0)  # The first steps are slow.
        time.sleep(2 * PROMPT_MEMORY_S)
        yield script
    finally:
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
        script.wait()


def stream(url, tokens, pace_ms=None):
    """The text, and the time of each chunk."""
    extra = {"ignore_eos": True} | ({} if pace_ms is None else {"vllm_xargs": {"perwatt_pace_ms": pace_ms}})
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120) as client:
        reply = client.completions.create(
            model=MODEL, prompt=REPETITIVE, max_tokens=tokens, temperature=0, stream=True, extra_body=extra
        )
        chunks = [(chunk.choices[0].text, time.monotonic()) for chunk in reply]
    return "".join(text for text, _ in chunks), [at_s for _, at_s in chunks]


def test_under_speculation_the_time_a_token_lands_on_the_pace_and_the_text_is_the_same(served, vllm_url):
    text, times_s = stream(served.url, 49)
    tokens_per_step, tpot_s = 48 / (len(times_s) - 1), (times_s[-1] - times_s[0]) / 48
    print(f"{tokens_per_step:.1f} tokens a step, TPOT {tpot_s / PACE_S - 1:+.1%} of the pace")
    assert tokens_per_step >= 2
    assert tpot_s == pytest.approx(PACE_S, rel=0.05)
    assert text == stream(vllm_url, 49)[0]


def test_sigterm_lets_a_paced_stream_finish_at_full_speed(served):
    whole = stream(served.url, 80, pace_ms=0)[0]
    with ThreadPoolExecutor() as pool:
        paused_s = scrape(served.url)["0"].pace_paused_s
        reply = pool.submit(stream, served.url, 80, pace_ms=1000)
        wait_until(lambda: scrape(served.url)["0"].pace_paused_s > paused_s + 1, 60)
        served.terminate()
        text, times_s = reply.result()
    assert text == whole
    assert times_s[-1] - times_s[0] < 40  # half of what the pace would take
    assert served.wait(60) == 0
