import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perwatt import api
from perwatt.deploy.read.find import definition_at, definitions_in, notes_for_trials
from perwatt.records.errors import InputError
from tests.deploy import files
from tests.deploy.files import read


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("HF_TOKEN", "MODEL", "SEQS", "KEY"):
        monkeypatch.delenv(name, raising=False)


def service(*lines):
    return "services:\n  llm:\n    image: vllm/vllm-openai\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("saved_as", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize("text", files.ALL)
def test_every_shape_gives_the_same_model_and_flags(text, saved_as, tmp_path):
    command = read(tmp_path, saved_as(text)).command
    assert (command.model, command.flags["max-num-seqs"], command.flags["enforce-eager"]) == ("M", "64", True)


def test_a_trial_has_the_services_gpus_ports_and_volumes_but_not_its_name(tmp_path):
    text = service(
        "container_name: chat",
        "restart: always",
        "command: M",
        "ipc: host",
        "ulimits: {memlock: -1}",
        "ports: [{target: 8000, published: 81}]",
        "volumes: [./m:/m:ro, cache:/c, {type: bind, source: /a, target: /b}]",
        "deploy: {resources: {reservations: {devices: [{device_ids: ['2', '3'], capabilities: [gpu]}]}}}",
    )
    assert shlex.join(read(tmp_path, f"name: shop\n{text}").line) == (
        "docker run --ipc host --ulimit memlock=-1 -p 81:8000 --gpus '\"device=2,3\"' "
        f"-v {tmp_path}/m:/m:ro -v shop_cache:/c -v /a:/b vllm/vllm-openai M"
    )


def test_the_environment_outranks_dot_env_which_outranks_a_default(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("# ours\nexport MODEL='a b'\nSEQS=8 # low\nEMPTY=\nBOTH=\"${SEQS}k\"\n")
    (tmp_path / "engine.env").write_text("VLLM_A=${BOTH}\rVLLM_B=1\r")
    monkeypatch.setenv("SEQS", "9")
    command = "command: ['${MODEL:-x}', '--a=$SEQS', '--b=${EMPTY:-${NO:-d}}', '--c=${EMPTY-e}', '--d=$$SEQS']"
    found = read(tmp_path, service(command, "env_file: engine.env", "environment: {VLLM_B: 2}")).command
    assert (found.model, found.flags) == ("a b", {"a": "9", "b": "d", "c": "", "d": "$SEQS"})
    assert found.variables == {"VLLM_A": "9k", "VLLM_B": "2"}


def test_a_secret_reaches_the_container_without_being_in_dockers_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hub-secret-1234")
    command = read(tmp_path, files.COMPOSE_LIST).command
    assert command.variable("HF_TOKEN") == "hub-secret-1234"
    assert "hub-secret-1234" not in " ".join(command.words)


def test_a_shell_blocks_earlier_commands_run_before_the_engine(tmp_path):
    *_, shell, flag, script, _, program = read(tmp_path, files.COMPOSE_SHELL).command.words[:-5]
    assert (shell, flag, program) == ("/bin/bash", "-c", "vllm")
    assert script == 'set -e\npip install extras  # it\'s needed\nexec "$@"'


def test_what_a_trial_lacks_is_named_with_the_way_to_supply_it(tmp_path, monkeypatch):
    found = read(tmp_path, files.DEPLOYMENT)
    assert notes_for_trials(found, simulated=True) == []
    with pytest.raises(InputError, match=r"(?s)Secret hub: export HF_TOKEN=.*model-store.*PERWATT_VOLUME_WEIGHTS="):
        notes_for_trials(found, simulated=False)
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setenv("PERWATT_VOLUME_WEIGHTS", "/srv/w")
    found = read(tmp_path, files.DEPLOYMENT.replace("replicas: 1", "replicas: 3"))
    assert found.command.docker.values("volume") == ["/srv/w:/weights"]
    assert "has 3 replicas, and a trial runs one" in notes_for_trials(found, simulated=False)[0]


def test_a_variable_that_is_not_set_stops_a_trial_but_not_a_diagnosis(tmp_path):
    found = read(tmp_path, service("command: M --api-key ${KEY} --enforce-eager ${EXTRA_ARGS}"))
    assert found.command.flags == {"api-key": "${KEY}", "enforce-eager": True}
    with pytest.raises(InputError, match=r"\$KEY, which is not set"):
        notes_for_trials(found, simulated=False)


def test_a_config_file_is_read_through_a_mount_a_config_map_or_the_units_folder(tmp_path):
    (tmp_path / "vllm.yaml").write_text("model: M\nmax-num-seqs: 5\n")
    pod = files.POD.partition("      command:")[0] + (
        "      args: [--config, /c/vllm.yaml]\n      volumeMounts: [{name: c, mountPath: /c}]\n"
        "  volumes: [{name: c, configMap: {name: c}}]\n---\n"
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\ndata: {vllm.yaml: '{model: M, max-num-seqs: 5}'}\n"
    )
    unit = f"[Service]\nWorkingDirectory={tmp_path}\nExecStart=vllm serve --config vllm.yaml\n"
    for text in (service("command: --config /c/vllm.yaml", "volumes: ['.:/c']"), pod, unit):
        command = read(tmp_path, text).command
        assert (command.model, command.flags["max-num-seqs"]) == ("M", "5")


def test_a_unit_is_read_with_its_files_drop_ins_and_instance(tmp_path):
    (tmp_path / "env").write_text('ARGS="--a 1 --b 2"\nONE=x y # z\n')
    (tmp_path / "llm@.service.d").mkdir()
    (tmp_path / "llm@.service.d" / "more.conf").write_text("[Service]\nEnvironment=LATE=3\n")
    (tmp_path / "llm@.service").write_text(
        f"[Service]\nEnvironmentFile={tmp_path}/env\nEnvironmentFile=-/none\nExecStart=/old\nExecStart=\n"
        'ExecStart=-vllm serve %i $ARGS --c ${ONE} --d "5%% \\x41$$" --e=${LATE}\n'
    )
    found = definition_at(f"{tmp_path}/llm@.service:M")
    assert found.command.model == "M"
    assert found.command.flags == {"a": "1", "b": "2", "c": "x y # z", "d": "5% A$", "e": "3"}
    assert found.needs == []


def test_the_chart_turns_prefix_caching_off_under_any_vllm_config(tmp_path):
    assert read(tmp_path, files.HELM).command.flags["enable-prefix-caching"] is False
    assert "enable-prefix-caching" not in read(tmp_path, files.HELM.partition("    vllmConfig")[0]).command.flags


def test_the_engine_is_found_among_other_services_and_several_need_a_name(tmp_path):
    (path := tmp_path / "c.yaml").write_text(files.COMPOSE_LIST + "  front:\n    image: lmcache/vllm-router\n")
    assert definition_at(str(path)).name == "llm"
    path.write_text(files.COMPOSE_ANCHOR)
    assert [found.name for found in definitions_in(files.COMPOSE_ANCHOR, path)] == ["llm", "other"]
    with pytest.raises(InputError, match=r"llm, other could each be the engine.*c\.yaml:llm"):
        definition_at(str(path))
    with pytest.raises(InputError, match=r'no service "chat".*llm, other'):
        definition_at(f"{path}:chat")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (service("entrypoint: /start.sh"), "flags can't be seen"),
        (service(), "names no model"),
        (service("command: M --a 'b"), "never closed"),
        (service("command: M", "ports: 8000: 1"), "line 5"),
        (service("command: M", "deploy: [1]"), "wrong kind of value"),
        ("apiVersion: v1\nkind: InferenceService\n", "shows no engine"),
        ("{{- if .Values.on }}\napiVersion: v1\n", "helm template"),
        ("a: &a [*a]\n", "past the limit"),
        (service("\tcommand: M"), "not tabs"),
        ("```yaml\n" + service(), "came with a paste"),
        pytest.param(service("command: M" + " -a" * 30_000), "limit of 64,000 characters", id="long"),
        ("just: yaml\n", "shows no engine"),
        ("[Service]\nExecStart=/usr/bin/docker compose up\n", "Give --from the Compose file"),
        ("[Service]\nExecStart=/opt/start.sh\n", "flags can't be seen"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(files.ALL), st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, text, data):
    at = data.draw(st.integers(0, len(text)))
    damaged = (
        text[:at] + data.draw(st.text("'\"\\$%{}[]:-*&#\n ", max_size=3)) + text[at + data.draw(st.integers(0, 9)) :]
    )
    try:
        assert read(tmp_path_factory.getbasetemp(), damaged).line
    except InputError as error:
        assert "chat." in str(error)


def test_a_client_with_the_engines_name_in_its_image_is_passed_over(tmp_path):
    (path := tmp_path / "c.yaml").write_text(service("command: M") + "  app: {image: chat-for-vllm}\n")
    assert "app shows no command" in definition_at(str(path)).notes[0]
    assert [found.name for found in definitions_in(path.read_text(), path)] == ["llm"]


def test_doctor_checks_every_engine_of_a_file_that_has_several(tmp_path):
    other = "  other: {image: 'vllm/vllm-openai:v0.30.0', command: M --swap-space 4}\n"
    (path := tmp_path / "c.yaml").write_text(service("command: M") + other)
    assert [finding.code for finding in api.doctor(file=str(path)).findings] == ["stale-flag"]
