import pytest

from perwatt import api

COMPOSE = """services:
  llm:
    image: vllm/vllm-openai:v0.30.0
    command: [Qwen/Qwen3-8B]
    deploy: {replicas: 3}
"""


@pytest.mark.slow
def test_the_load_of_three_simulated_replicas_is_not_given_to_one_real_one(tmp_path, standins):
    (path := tmp_path / "compose.yaml").write_text(COMPOSE)
    engine = {"from": str(path), "simulate": "h100-sxm"}
    api.bench({"engine": engine, "workload": {"chat": {"rate": 6}}, "duration": "10s"}, out=tmp_path / "out")
    with pytest.raises(api.Error, match="3 replicas"):
        api.check(tmp_path / "out", command="vllm serve M")
