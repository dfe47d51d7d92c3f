from itertools import pairwise

import openai
import pytest

from perwatt.client.driver import run_load
from perwatt.client.metrics import scrape
from perwatt.client.server import probe
from perwatt.records.load import Load, RequestClass
from perwatt.workload.trace import read_trace
from tests.real.installed import running
from tests.router.harness import router, until

pytestmark = pytest.mark.engines


@pytest.fixture
def client(vllm_url):
    with router(vllm_url, window_s=0.003, priority_below=100) as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_the_sdk_gets_the_same_answers_through_the_router(client, vllm_url):
    model = client.models.list().data[0].id
    ask = {"model": model, "messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 6}
    direct = openai.OpenAI(base_url=f"{vllm_url}/v1", api_key="none").chat.completions.create(**ask, temperature=0)
    whole = client.chat.completions.create(**ask, temperature=0)
    *chunks, last = client.chat.completions.create(
        **ask, temperature=0, stream=True, stream_options={"include_usage": True}
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert direct.choices[0].message.content == whole.choices[0].message.content == streamed
    assert last.usage.total_tokens == direct.usage.total_tokens
    assert client.completions.create(model=model, prompt="One, two,", max_tokens=2).usage.completion_tokens == 2
    assert client.responses.create(model=model, input="Hello.", max_output_tokens=4).usage.output_tokens > 0
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.chat.completions.create(**ask | {"model": "another"})


def test_vllm_stops_generating_when_the_client_leaves(client, vllm_url):
    model, before = client.models.list().data[0].id, scrape(vllm_url)["0"].output_tokens
    ask = {"model": model, "prompt": "One,", "max_tokens": 3000, "extra_body": {"ignore_eos": True}}
    with client.completions.create(**ask, stream=True) as stream:
        next(stream), next(stream)
        until(lambda: scrape(vllm_url)["0"].running == 1)
    until(lambda: scrape(vllm_url)["0"].running == 0)
    assert scrape(vllm_url)["0"].output_tokens - before < 300


def test_affinity_keeps_turns_in_llama_cpps_cache_and_the_recording_has_its_counts(llama_command, tmp_path):
    command, path = [*llama_command, "-c", "4096", "-np", "4", "-t", "1"], tmp_path / "recorded.csv"
    chat = RequestClass(concurrency=1, requests=6, turns=3, prompt_tokens=80, output_tokens=4)
    with (
        running(command, tmp_path / "a") as a,
        running(command, tmp_path / "b") as b,
        router(a, b, policy="affinity", record=path) as url,
    ):
        run = run_load(probe(url), Load(classes={"chat": chat}, duration_s=None, warmup_s=0))
        # The client has its last token a moment before the router writes that row.
        sent = [request.prompt_tokens for request in run.requests]
        until(lambda: list(read_trace(str(path)).prompt_tokens[-6:]) == sent)
    later = [
        (before, turn) for before, turn in pairwise(run.requests) if turn.prompt_tokens > before.prompt_tokens + 40
    ]
    assert [turn.cached_tokens >= before.prompt_tokens - 5 for before, turn in later] == [True] * 4
