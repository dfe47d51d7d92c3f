"""A marker in any value of a user's file reaches no output, unless the place is safe and the marker looks harmless."""

import json
import random
import shlex
import string

import pytest
import yaml

from perwatt import api
from perwatt.deploy.deployment import deployment_of
from perwatt.deploy.read.find import definition_at
from perwatt.deploy.write.changed_file import changed_file
from perwatt.deploy.write.serve_script import serve_sh
from perwatt.doctor.launch import launch_of
from perwatt.host.files import to_json
from perwatt.host.secrets import Redactor, without_secrets
from perwatt.records.errors import InputError
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from perwatt.study.deployment_file import with_command_of_file
from tests.deploy import files
from tests.deploy.yaml_shapes import AUTOSCALED, WITH_DIFF, WITHOUT_DIFF

WINNER = {"engine.max-num-seqs": 8}
COMPOSE = "services:\n  llm:\n    image: vllm/vllm-openai\n    command: [M, --max-num-seqs, '64']\n"
POD = """\
apiVersion: v1
kind: Pod
metadata: {name: chat}
spec:
  containers:
  - name: llm
    image: vllm/vllm-openai
    args: [M, --max-num-seqs, '64']
"""
UNIT = "[Service]\nExecStart=vllm serve M --max-num-seqs 64\n"
QUADLET = "[Container]\nImage=vllm/vllm-openai\nExec=M --max-num-seqs 64\n"
SCRIPT = "#!/bin/sh\nvllm serve M --max-num-seqs 64\n"

# The marker is `<Y>` as a YAML string, `<U>` in a unit, `<Q>` in a script, `<S>` in a shell block, and `<J>` in JSON.
UNKNOWN_PLACES = [
    *(COMPOSE.replace("'64'", f"'64', {words}") for words in ("--api-key, <Y>", "--thing, <Y>", "--x-config, <J>")),
    *(
        COMPOSE + lines
        for lines in (
            "    environment: {VLLM_API_KEY: <Y>}",
            "    environment: {VLLM_THING: <Y>}",
            "    environment:\n      THING: &a <Y>\n      OTHER: *a",
            "    healthcheck: {test: [CMD, curl, -u, <Y>]}",
            "    healthcheck: {test: [CMD-SHELL, <S>]}",
            "    labels: {traefik.basicauth.users: <Y>}",
            "    logging: {options: {splunk-thing: <Y>}}",
            "    build: {args: {USER: <Y>}}",
            "  cache: {image: redis, command: [redis-server, --requirepass, <Y>]}",
            "  cache: {image: redis, command: [redis-cli, auth, <Y>]}",
            "  job: {image: curl, command: <S>}",
            "  job: {image: curl, entrypoint: [sh, -c], command: [<S>]}",
            "configs: {a: {content: <Y>}}",
            "x-note: [<Y>]",
        )
    ),
    *(
        POD + lines
        for lines in (
            "    env: [{name: THING, value: <Y>}]",
            "    readinessProbe: {httpGet: {httpHeaders: [{name: X-Team, value: <Y>}]}}",
            "    lifecycle: {postStart: {exec: {command: [sh, -c, <S>]}}}",
            "  - {name: side, image: busybox, args: [<Y>]}",
            "---\n{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {name: <Y>}}",
            "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: s}, data: {server.pem: <Y>}}",
            "    volumeMounts: [{name: c, mountPath: /c}]\n  volumes: [{name: c, configMap: {name: c}}]\n"
            "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: c}, data: {a.json: <J>}}",
        )
    ),
    files.HELM.replace("{secretName: hub, secretKey: token}", "<Y>"),
    files.HELM.replace('"--enforce-eager"', "--thing, <Y>"),
    files.HELM + "  vllmApiKey: <Y>",
    files.HELM + "  configs: {THING: <Y>}",
    files.HELM + "store: {secretKey: <Y>}",
    UNIT.replace("64", "64 --thing <U>"),
    UNIT + "ExecStartPre=docker login -u ci -p <U>",
    UNIT + "ExecStopPost=/opt/notify <U>",
    UNIT + "Environment=THING=<U>",
    UNIT + "SetCredential=key:<U>",
    UNIT + "X-Thing=<U>",
    *(QUADLET + line for line in ("Environment=THING=<U>", "HealthCmd=<U>", "PodmanArgs=--thing <U>")),
    QUADLET.replace("64", "64 --thing <U>"),
    SCRIPT.replace("64", "64 --thing <Q>"),
    *(SCRIPT + line for line in ("THING=<Q>", "export THING=<Q>", "A=(\n  --api-key\n  <Q>\n)", "curl -u <Q> x")),
    *(SCRIPT + line for line in ("A=(<Q>)", "hf auth login --token <Q>", "echo <Q> | docker login", "f() { g <Q>; }")),
    *(SCRIPT + line for line in ("cat > a <<END\n<Q>\nEND", "login <<< <Q>", '[ "$A" = <Q> ]', "A=$(b <Q>)")),
]
SAFE_PLACES = [
    COMPOSE + "    labels: {note: <Y>}",
    COMPOSE + "    environment: {VLLM_LOGGING_LEVEL: <Y>}",
    COMPOSE + "    # <Y>",
    COMPOSE.replace("'64'", "'64', --served-model-name, <Y>"),
    POD.replace("{name: chat}", "{name: chat, annotations: {note: <Y>}}"),
    UNIT + "Description=<U>",
    UNIT + "# <U>",
]


def filled(template, marker):
    for_unit = '"' + marker.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
    spellings = {
        "<Y>": json.dumps(marker),
        "<U>": for_unit,
        "<Q>": shlex.quote(marker),
        "<S>": json.dumps(f"curl -u {shlex.quote(marker)} http://localhost/health"),
        "<J>": json.dumps(json.dumps({"extra": {"thing": marker}})),
    }
    (place,) = (place for place in spellings if place in template)
    return template.replace(place, spellings[place]) + "\n"


def outputs(folder, text, **settings):
    """What is stored or shown of this file, by name. None where it is refused."""
    given = files.saved(folder, text)
    try:
        target = with_command_of_file(Target(file=given if "other:" in text else given.removesuffix(":llm")), "")
    except InputError:
        return None
    study, launch = Study(engine=target, workload={}), launch_of(target.command, here=False, secrets=target.secrets)
    flags = definition_at(target.file).command.flags
    facts = RigFacts(engine="vllm", command=target.command, flags=flags, secrets=target.secrets, gpus=files.GPUS)
    changed = changed_file(study, facts, WINNER | settings)
    stored = to_json([without_secrets(study), without_secrets(facts), without_secrets(launch)]).decode()
    scripts = serve_sh(deployment_of(target, facts, WINNER), target)
    return {"stored": stored, "notes": str([changed.notes, changed.steps]), **scripts, **changed.files}


def punctuated(draw, first, last):
    """The two halves, with punctuation between them and sometimes around them."""
    before, between, after = ("".join(draw.choices(string.punctuation + " ", k=draw.randint(0, 2))) for _ in range(3))
    return f"{before}{first}{between}{last}{after}"


@pytest.mark.parametrize("number", range(len(UNKNOWN_PLACES)))
def test_a_value_in_an_unknown_place_is_in_no_output_however_plain_it_looks(number, tmp_path):
    draw = random.Random(number)
    markers = ["zebra quilt", "zebra$$quilt", *(punctuated(draw, "zebra", "quilt") for _ in range(4))]
    results = {marker: outputs(tmp_path, filled(UNKNOWN_PLACES[number], marker)) for marker in markers}
    assert results["zebra quilt"]["changes.diff"]
    assert [marker for marker, made in results.items() if "zebra" in str(made) or "quilt" in str(made)] == []


@pytest.mark.parametrize("number", range(len(SAFE_PLACES)))
def test_a_value_in_a_safe_place_is_copied_unless_it_looks_like_a_secret(number, tmp_path):
    made, draw = outputs(tmp_path, filled(SAFE_PLACES[number], "zebra")), random.Random(number)
    assert "zebra" in made.get("chat.yaml", made.get("chat.service"))
    for marker in (punctuated(draw, "zebra7Kq", "quilt41X") for _ in range(4)):
        assert "zebra" not in str(outputs(tmp_path, filled(SAFE_PLACES[number], marker)))


def values_in(node):
    if isinstance(node, yaml.ScalarNode):
        return [(node.start_mark.index, node.end_mark.index)]
    items = [item[1] if isinstance(node, yaml.MappingNode) else item for item in node.value]
    return [span for item in items for span in values_in(item)]


@pytest.mark.parametrize(
    "text", [files.COMPOSE_LIST, files.COMPOSE_ANCHOR, files.HELM, AUTOSCALED, *WITH_DIFF, *WITHOUT_DIFF]
)
def test_a_key_in_place_of_any_value_is_in_no_output(text, tmp_path):
    draw = random.Random(0)
    settings = {"layout.replicas": 2} if text == AUTOSCALED else {}
    assert outputs(tmp_path, text)
    for start, end in {span for root in yaml.compose_all(text) for span in values_in(root)}:
        marked = text[:start] + json.dumps(punctuated(draw, "zebra7Kq", "quilt41X")) + text[end:]
        assert "zebra" not in str(outputs(tmp_path, marked, **settings)), marked


@pytest.mark.parametrize("text", files.ALL)
def test_a_plain_file_is_copied_and_its_command_is_stored_whole(text, tmp_path):
    made = outputs(tmp_path, text)
    assert made.keys() & {"chat.yaml", "chat.service"}
    assert "<redacted>" not in str(made)


@pytest.mark.parametrize("text", [files.COMPOSE_LIST, files.DEPLOYMENT, files.STATEFUL_SET, files.HELM, files.UNIT])
def test_nothing_that_a_recipe_adds_is_taken_for_a_secret(text, tmp_path):
    draft = {"method": "eagle3", "model": "RedHatAI/Qwen3-8B-speculator.eagle3", "num_speculative_tokens": 3}
    settings = {"layout.replicas": 2, "router.policy": "length", "pace.tpot": "25ms", "pace.unstreamed": True}
    made = outputs(tmp_path, text, **settings, **{"env.VLLM_NOTE": files.AWKWARD, "engine.speculative-config": draft})
    assert made.keys() & {"chat.yaml", "chat.service"} and "<redacted>" not in made["changes.diff"]


@pytest.mark.parametrize(
    "text", [COMPOSE + "    env_file: private.env\n", UNIT + "EnvironmentFile=FOLDER/private.env\n"]
)
def test_nothing_from_an_env_file_is_stored_or_logged(text, tmp_path):
    (tmp_path / "private.env").write_text(
        "HF_HOME=/srv/zebra\nMODE=zebra\nWORKERS=31415\nHOOK=https://x.example/zebra\n"
    )
    made = outputs(tmp_path, text := text.replace("FOLDER", str(tmp_path)))
    assert "zebra" not in str(made) and "31415" not in str(made)
    assert 'MODE="${MODE:?}"' in made["serve.sh"]
    redactor = Redactor(files.read(tmp_path, text).secrets)
    assert "zebra" not in redactor.quotation("{'MODE': 'zebra'} HF_HOME=/srv/zebra, posting to https://x.example/zebra")


@pytest.mark.slow
def test_a_study_with_secrets_stores_none_and_still_resumes_and_checks(tmp_path):
    (tmp_path / "private.env").write_text("PHRASE=zebra horse staple\nGOAL=throughput\nGPU=h100-sxm\n")
    text = COMPOSE.replace("M,", "Qwen/Qwen3-8B, --api-key, zebra$$7,").replace("'64'", "'2'")
    engine = {"from": files.saved(tmp_path, text + "    env_file: private.env\n"), "simulate": "h100-sxm"}
    load = {"workload": {"main": {"concurrency": 8, "output_tokens": 20}}, "duration": "5s", "tolerance": "100%"}
    study = {"engine": engine, "goal": "throughput", "knobs": {"engine.max-num-seqs": [8]}, **load}
    first = api.tune(study, out=tmp_path / "out")
    assert api.tune(study, out=tmp_path / "out").best.settings == first.best.settings == WINNER
    assert api.check(tmp_path / "out").verdict == "same"
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"zebra" in path.read_bytes()] == []


def chain(reference):
    return [("A0", "x" * 10), *((f"A{n + 1}", reference.format(f"A{n}") * 10) for n in range(12))]


@pytest.mark.parametrize(
    "text",
    [
        COMPOSE + "    env_file: chain.env\n",
        POD + f"    env: {json.dumps([{'name': name, 'value': value} for name, value in chain('$({})')])}\n",
        f"[Service]\nExecStart=sh -c '{'; '.join(map('='.join, chain('$${}')))}; vllm serve M'\n",
    ],
)
def test_variables_that_multiply_each_other_are_refused(text, tmp_path):
    (tmp_path / "chain.env").write_text("\n".join(map("=".join, chain("${{{}}}"))))
    with pytest.raises(InputError, match="limit"):
        files.read(tmp_path, text)
