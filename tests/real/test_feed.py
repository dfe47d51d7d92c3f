import json
import subprocess

import pytest

from tests.real.installed import ENGINES, MODEL, running

pytestmark = pytest.mark.engines

# vLLM's own model of a row of OpenAI's Batch output, run by vLLM's own Python.
READER = """
import sys
from vllm.entrypoints.launchers.run_batch import BatchRequestOutput
for line in open(sys.argv[1]):
    row = BatchRequestOutput.model_validate_json(line)
    print(row.custom_id, row.response.body.usage.completion_tokens)
"""


def test_a_batch_on_vllm_is_read_by_vllms_own_batch_types(perwatt, vllm_url, tmp_path):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Count."}], "max_tokens": 4, "ignore_eos": True}
    rows = [{"custom_id": f"r{n}", "method": "POST", "url": "/v1/chat/completions", "body": body} for n in range(24)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    done = perwatt("feed", "in.jsonl", "--url", vllm_url, "--out", "out.jsonl", "--json")
    assert json.loads(done.stdout)["output_tokens"] == 24 * 4, done.stderr
    reader = [ENGINES / "vllm/venv/bin/python", "-c", READER, tmp_path / "out.jsonl"]
    read = subprocess.run(reader, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert {f"r{n} 4" for n in range(24)} <= set(read)


def test_plain_prompts_on_llama_cpp_with_one_beyond_its_context(perwatt, llama_command, tmp_path):
    (tmp_path / "in.txt").write_text("Name a colour.\n" * 12 + "word " * 2000)
    with running([*llama_command, "-c", "1024", "-np", "2", "--metrics"], tmp_path) as url:
        done = perwatt("feed", "in.txt", "--url", url, "--out", "out.jsonl", "--api", "chat", "--max-tokens", 4)
    rows = {row["custom_id"]: row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    assert rows.pop("line-13")["error"]["code"] == "http_400"
    assert [bool(row["response"]["body"]["choices"][0]["message"]["content"]) for row in rows.values()] == [True] * 12
    assert "12 ok and 1 failed" in done.stdout
