import csv
import json

import pytest

from perwatt.engines.address import free_port
from tests.deploy.scripts import serving

pytestmark = pytest.mark.engines


def test_a_tune_on_vllm_outlives_a_rejected_setting_and_its_winner_starts(perwatt, vllm_command, tmp_path):
    rows = [f"{i / 2},{40 + i},{19 + i % 3}" for i in range(8)]
    (tmp_path / "requests.csv").write_text("\n".join(["timestamp,input_tokens,output_tokens", *rows]))
    port = free_port()
    done = perwatt(
        *["tune", "--json", "--out", "out", "--trace", "requests.csv", "--warmup", "0", "--goal", "throughput"],
        # Eight streams at once are each slower than one alone, which the default tolerance would forbid.
        *["--tolerance", "1000%", "--knob", "engine.max-num-seqs=1,8,many"],
        *["--", *vllm_command, "--port", port, "--max-num-seqs", "1"],
        timeout=840,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    (rejected,) = [trial for trial in result["trials"] if trial["status"] == "crashed"]
    assert rejected["settings"] == {"engine.max-num-seqs": "many"}
    assert "--max-num-seqs" in rejected["reason"]
    assert (result["verdict"], result["best"]["settings"]) == ("improved", {"engine.max-num-seqs": 8}), done.stderr
    with serving(tmp_path / "out" / "recipe" / "serve.sh", port, timeout_s=300):
        assert "--max-num-seqs 8" in (tmp_path / "out" / "recipe" / "serve.sh").read_text()


def test_a_tune_on_llama_cpp_sends_the_azure_traces_lengths(perwatt, llama_command, shared):
    trace = shared / "data" / "traces" / "AzureLLMInferenceTrace_conv.csv"
    rows = list(csv.DictReader(trace.read_text().splitlines()))[:2]
    done = perwatt(
        *["tune", "--json", "--trace", trace, "--requests", "2", "--warmup", "0", "--goal", "throughput"],
        *["--budget", "75s", "--knob", "engine.parallel=2", "--", *llama_command, "-c", "4096", "-np", "1", "-t", "2"],
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    trials = json.loads(done.stdout)["trials"]
    assert len(trials) == 2
    for summary in (trial["summary"] for trial in trials):
        plays = summary["requests"]["ok"] / 2
        assert (summary["token_source"], summary["requests"]["failed"]) == ("usage", 0)
        assert summary["prompt_tokens"] == pytest.approx(plays * sum(int(r["ContextTokens"]) for r in rows), rel=0.03)
        assert summary["output_tokens"] == pytest.approx(plays * sum(int(r["GeneratedTokens"]) for r in rows), rel=0.03)
