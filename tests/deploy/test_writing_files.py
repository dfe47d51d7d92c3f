import difflib

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from perwatt.deploy.read.definition import CannotChange
from perwatt.deploy.read.find import definition_at
from tests.deploy import files
from tests.deploy.files import changed, read

TEXT = st.text("ab '\"\\$%{}()#:,;&`*\n\té", max_size=8).map("x{}".format)
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "engine.max-num-seqs": st.sampled_from([8, "unset"]),
        "engine.enforce-eager": st.sampled_from([False, "unset"]),
        "engine.enable-prefix-caching": st.booleans(),
        "engine.chat-template": TEXT,
        "engine.speculative-config": st.just({"method": "ngram", "num_speculative_tokens": 2}),
        "env.VLLM_NOTE": TEXT,
        "layout.tensor-parallel": st.just(2),
        "pace.tpot": st.just("25ms"),
    },
)


def difference(before, after):
    return [line for line in difflib.ndiff(before.splitlines(), after.splitlines()) if line[0] in "+-"]


@pytest.mark.parametrize("text", files.ALL)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(chosen=SETTINGS)
@example(chosen={"engine.chat-template": files.AWKWARD, "env.VLLM_NOTE": files.AWKWARD, "pace.tpot": "25ms"})
@example(chosen={"engine.max-num-seqs": "unset", "engine.enforce-eager": "unset"})
def test_a_written_file_reads_back_as_the_deployment(tmp_path_factory, text, chosen):
    folder = tmp_path_factory.getbasetemp()
    deployment, written = changed(read(folder, text), chosen)
    now, wanted = read(folder, written.text).command, deployment.replicas[0]
    assert (now.model, now.flags, now.variables) == (wanted.model, wanted.flags, wanted.variables)
    if "other:" in text:
        other = definition_at(f"{folder}/chat.yaml:other").line
        assert other == definition_at(files.saved(folder, text).replace(":llm", ":other")).line


@pytest.mark.parametrize("text", files.ALL)
def test_writing_no_change_gives_the_same_text(text, tmp_path):
    assert changed(read(tmp_path, text), {})[1].text == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            files.COMPOSE_LIST,
            ['-       - "64"  # was 32', '+       - "8"  # was 32', "+       - --seed", '+       - "1"'],
        ),
        (
            files.COMPOSE_FOLDED,
            ["-             --max_num_seqs ${SEQS:-64}", "+             --max_num_seqs 8", "+             --seed 1"],
        ),
        (
            files.UNIT,
            [
                "-     --max-num-seqs 64 \\",
                "+     --max-num-seqs 8 \\",
                "-     --enforce-eager",
                "+     --enforce-eager \\",
                "+     --seed 1",
            ],
        ),
        (
            files.HELM,
            [
                "-       maxNumSeqs: 64  # measured in May",
                "+       maxNumSeqs: 8  # measured in May",
                '-       extraArgs: ["--enforce-eager"]',
                '+       extraArgs: ["--enforce-eager", "--seed", "1"]',
            ],
        ),
    ],
)
def test_only_the_needed_lines_change_in_the_files_own_style(text, expected, tmp_path):
    written = changed(read(tmp_path, text), {"engine.max-num-seqs": 8, "engine.seed": 1})[1]
    assert sorted(difference(text, written.text)) == sorted(expected)


def test_a_flag_from_a_variable_is_outranked_but_cannot_be_removed(tmp_path):
    found = read(tmp_path, '[Service]\nEnvironment="A=--max-num-seqs 64"\nExecStart=vllm serve M $A\n')
    assert "$A --max-num-seqs 8\n" in changed(found, {"engine.max-num-seqs": 8})[1].text
    with pytest.raises(CannotChange, match="a variable"):
        changed(found, {"engine.max-num-seqs": "unset"})


def test_a_first_vllm_config_does_not_turn_prefix_caching_off(tmp_path):
    written = changed(read(tmp_path, files.HELM.partition("    vllmConfig")[0]), {"engine.seed": 1})[1]
    config = yaml.safe_load(written.text)["servingEngineSpec"]["modelSpec"][0]["vllmConfig"]
    assert config == {"enablePrefixCaching": True, "extraArgs": ["--seed", "1"]}


def test_replicas_go_in_the_formats_own_field_with_the_gpus_that_each_needs(tmp_path):
    layout = {"layout.replicas": 2, "layout.tensor-parallel": 1}
    manifest = files.DEPLOYMENT.replace('"--enforce-eager"', '"-tp", "2"')
    text = changed(read(tmp_path, manifest), layout)[1].text
    assert "replicas: 2  # one is enough" in text
    assert "nvidia.com/gpu: 1\n" in text
    values = changed(read(tmp_path, files.HELM + "      tensorParallelSize: 2\n"), layout)[1].text
    model = yaml.safe_load(values)["servingEngineSpec"]["modelSpec"][0]
    assert (model["replicaCount"], model["requestGPU"], model["vllmConfig"]["tensorParallelSize"]) == (2, 1, 1)


def test_compose_replicas_on_one_gpu_have_names_of_their_own_behind_a_router(tmp_path):
    text = changed(read(tmp_path, files.COMPOSE_LIST), {"layout.replicas": 2}, files.GPUS[:1])[1].text
    services = yaml.safe_load(text)["services"]
    assert services["llm"] == services["llm-2"]
    assert not services["llm"].keys() & {"ports", "container_name"}
    assert services["llm-router"]["ports"] == ["8001:8000"]
    assert services["llm-router"]["command"][-1] == "http://llm-2:8000"


def test_compose_replicas_on_their_own_gpus_are_a_service_each(tmp_path):
    text = changed(read(tmp_path, files.COMPOSE_LIST), {"layout.replicas": 2})[1].text
    (path := tmp_path / "new.yaml").write_text(text)
    gpus = [definition_at(f"{path}:{name}").command.docker.devices(None) for name in ("llm", "llm-2")]
    assert gpus == [["GPU-0"], ["GPU-1"]]


def test_a_router_in_a_cluster_names_each_pod_of_a_stateful_set(tmp_path):
    chosen = {"layout.replicas": 2, "router.policy": "length"}
    _, config, router, service = yaml.safe_load_all(changed(read(tmp_path, files.STATEFUL_SET), chosen)[1].text)
    args = router["spec"]["template"]["spec"]["containers"][0]["args"]
    assert args[-3::2] == ["http://chat-0.chat-pods:8000", "http://chat-1.chat-pods:8000"]
    assert "policy: length" in config["data"]["router.yaml"]
    assert service["spec"]["selector"] == router["spec"]["template"]["metadata"]["labels"]


def test_each_replica_of_a_unit_is_a_unit_on_loopback(tmp_path):
    written = changed(read(tmp_path, files.UNIT), {"layout.replicas": 2})[1]
    commands = [read(tmp_path, text).command for text in (written.text, written.files["chat-2.service"])]
    assert [(c.flags["host"], c.flags["port"], c.env["CUDA_VISIBLE_DEVICES"]) for c in commands] == [
        ("127.0.0.1", "8001", "0"),
        ("127.0.0.1", "8002", "1"),
    ]
    assert "Wants=chat.service chat-2.service" in written.files["chat-router.service"]
