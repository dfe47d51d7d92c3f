"""Faults provoked on a real vLLM, which schedules first come, first served."""

import asyncio
import json
import time

import aiohttp
import pytest

from perwatt.client.metrics import scrape
from perwatt.client.server import probe

pytestmark = pytest.mark.engines


def findings_of(done):
    assert done.returncode == 0, done.stderr
    return {finding["code"]: finding for finding in json.loads(done.stdout)["findings"]}


def wait_for_in_flight(url, count):
    deadline = time.monotonic() + 60
    while sum(sample.running + sample.waiting for sample in scrape(url).values()) != count:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_a_client_with_aiohttps_default_pool_is_found_from_the_servers_side(perwatt, vllm_url):
    body = {"model": probe(vllm_url).model, "prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "stream": True}

    def examine():
        wait_for_in_flight(vllm_url, 100)
        return perwatt("doctor", "--url", vllm_url, "--duration", "3s", "--json")

    async def with_256_requests():
        async def ask():
            async with session.post(f"{vllm_url}/v1/completions", json=body) as reply:
                await reply.read()

        async with aiohttp.ClientSession() as session:
            asking = [asyncio.create_task(ask()) for _ in range(256)]
            try:
                return await asyncio.to_thread(examine)
            finally:
                for task in asking:
                    task.cancel()
                await asyncio.gather(*asking, return_exceptions=True)

    findings = findings_of(asyncio.run(with_256_requests()))
    wait_for_in_flight(vllm_url, 0)
    assert next(iter(findings)) == "connection-limit"
    assert findings["connection-limit"]["severity"] == "problem"
    assert "100 running and 0 waiting" in findings["connection-limit"]["evidence"]


def test_the_probe_finds_that_priority_is_ignored_and_that_a_short_request_waits(perwatt, vllm_url):
    findings = findings_of(perwatt("doctor", "--url", vllm_url, "--duration", "1s", "--probe", "--json", timeout=300))
    assert {"priority-ignored", "head-of-line"} <= set(findings)
    assert "--scheduling-policy priority" in findings["priority-ignored"]["advice"]
    # It is the probe's own traffic, and the server is as it was meant to be.
    assert [code for code, finding in findings.items() if finding["severity"] == "problem"] == []
