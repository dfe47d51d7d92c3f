import json

import pytest

from perwatt.client.server import probe
from perwatt.net.http import address_of, call
from perwatt.rigs.guards import other_traffic
from perwatt.workload.metrics_traffic import read_traffic
from tests.waiting import wait_until

pytestmark = pytest.mark.engines

SHORT = ["--prompt-tokens", "40", "--output-tokens", "8", "--duration", "10s", "--warmup", "0", "--json"]


def assert_brackets_the_capacity(done):
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    light, heavy = result["points"]
    assert (light["meets_slo"], heavy["meets_slo"]) == (True, False)
    assert light["summary"]["requests"]["sent"] == 2
    assert heavy["summary"]["ttft_s"]["p95"] > light["summary"]["ttft_s"]["p95"]
    assert (result["capacity"]["rate_per_s"], result["replicas_needed"]) == (0.2, 5)


def test_llama_cpp_is_swept_on_one_start_and_its_result_checks_out(perwatt, llama_command, tmp_path):
    limits = ["--slo", "ttft_p95=4s", "--rates", "0.2,30", "--peak-rate", "0.9", "--out", "out"]
    assert_brackets_the_capacity(perwatt("sweep", *SHORT, *limits, "--", *llama_command, "-c", "2048", "-np", "2"))
    assert len(list((tmp_path / "out" / "logs").iterdir())) == 1
    checked = perwatt("check", "out", "--tolerance", "1000%", "--json", timeout=300)
    assert (checked.returncode, json.loads(checked.stdout)["findings"]) == (0, []), checked.stderr


def test_vllm_is_swept_and_its_metrics_give_back_the_traffic(perwatt, vllm_url, tmp_path):
    def scrape(name):
        (tmp_path / name).write_bytes(call(address_of(vllm_url), "/metrics")[1])

    few = ["--requests", "4", "--prompt-tokens", "150", "--output-tokens", "4", "--warmup", "0", "--json"]
    scrape("before.prom")
    sent = json.loads(perwatt("bench", "--url", vllm_url, *few).stdout)
    scrape("after.prom")
    found = read_traffic([str(tmp_path / "before.prom"), str(tmp_path / "after.prom")], print)
    # The client's few requests before a run, which measure the chat template, are among them.
    assert max(found.prompt_tokens.buckets, key=found.prompt_tokens.buckets.get) == 200
    assert found.prompt_tokens.buckets[200] >= sent["requests"]["ok"]
    limits = ["--slo", "ttft_p95=4s", "--rates", "0.2,30", "--peak-rate", "0.9"]
    assert_brackets_the_capacity(perwatt("sweep", "--url", vllm_url, *SHORT, *limits, "--allow-live", timeout=300))
    wait_until(lambda: not other_traffic(probe(vllm_url)), timeout_s=120)  # It drops what the overload left.
