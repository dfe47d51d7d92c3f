"""Commands inside shell scripts, Slurm jobs and shell blocks."""

import random
import subprocess

import pytest

from perwatt.deploy.read.find import definition_at, notes_for_trials
from perwatt.records.errors import InputError
from tests.deploy.diffs import patch, recipe_at

WANTED = ("M", {"max-num-seqs": "64", "enforce-eager": True})
# Bash can run each of these as it is, with a stand-in for `vllm`.
RUNNABLE = [
    "vllm serve M \\\n  --max-num-seqs 64 \\\n  --enforce-eager >/dev/null 2>&1 &\nwait",
    'MODEL="${1:-M}"\n: "${SEQS:=64}"\nexec vllm serve "$MODEL" --max-num-seqs $SEQS --enforce-eager "$@"',
    'ARGS=(\n  M  # it\'s the model\n  --max-num-seqs 64\n)\nARGS+=(--enforce-eager)\nvllm serve "${ARGS[@]}"',
    'EAGER=1\nA=()\nif [[ -n "$EAGER" && $EAGER != 0 ]]; then A+=(--enforce-eager); else A+=(--x); fi\n'
    '[ -z "$UNSET" ] || A+=(--y)\nvllm serve M --max-num-seqs 64 ${A[@]+"${A[@]}"}',
    'start() {\n  local n=$1\n  vllm serve $NAME --max-num-seqs "$n" --enforce-eager\n}\nNAME=M\nstart 64',
    'SIZE=big\ncase "$SIZE" in\n  small) N=1 ;;\n  huge|b*)\n    N=64\n    ;;\n  *) N=2 ;;\nesac\n'
    "vllm serve M --max-num-seqs $N --enforce-eager",
    'N=64\nwhile [[ $# -gt 0 ]]; do\n  case $1 in --n) N="$2"; shift 2;; esac\ndone\n'
    'CMD="vllm serve M --max-num-seqs $N"\nCMD+=" --enforce-eager"\necho "$CMD" >/dev/null\neval "$CMD"',
    "if [ 1 -gt 2 ]; then\n  vllm serve OTHER\nelif true; then\n  vllm serve M --max-num-seqs 64 --enforce-eager\n"
    "else\n  vllm serve THIRD\nfi",
    'A=x/y/M; B=64.a.b; C=--enforce-eager.a\nvllm serve ${A##*/} --max-num-seqs "${B%%.*}" ${C%.a}',
]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("MODEL", "SEQS", "N", "NAME", "EAGER", "UNSET", "GPUS"):
        monkeypatch.delenv(name, raising=False)


def script(folder, text, name="run.sh"):
    (path := folder / name).write_text(f"#!/bin/bash\n{text}\n")
    return str(path)


def words_that_bash_gives(path):
    (program := path.parent / "vllm").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {path.parent}/words\n')
    program.chmod(0o755)
    subprocess.run(["/bin/bash", path], env={"PATH": str(path.parent)}, check=True)
    return (path.parent / "words").read_text().splitlines()


@pytest.mark.parametrize("text", RUNNABLE)
@pytest.mark.slow
def test_the_command_is_the_one_that_bash_would_start(text, tmp_path):
    found = definition_at(script(tmp_path, text))
    assert (found.command.model, found.command.flags) == WANTED
    assert list(found.line[1:]) == words_that_bash_gives(tmp_path / "run.sh")
    assert notes_for_trials(found, simulated=False)


@pytest.mark.parametrize("text", RUNNABLE[:6])
@pytest.mark.slow
def test_bash_starts_the_recipes_command_from_the_patched_script(text, tmp_path):
    path, changed = recipe_at(script(tmp_path, text), {"engine.max-num-seqs": 8, "pace.tpot": "25ms"})
    patch(path, changed.files["changes.diff"])
    command = definition_at(str(path)).command
    assert (command.flags["max-num-seqs"], command.variable("PERWATT_PACE_MS")) == ("8", "25")
    assert list(command.words[1:]) == words_that_bash_gives(path)


@pytest.mark.parametrize(
    "start",
    [
        "srun --gres=gpu:1 vllm serve",
        "srun apptainer exec --nv -B /a:/a $SIF python3 -m vllm.entrypoints.openai.api_server --model",
        "singularity run --nv vllm-openai.sif --model",
        "ssh node1 vllm serve",
    ],
)
def test_a_launcher_is_never_part_of_a_trial_and_the_recipe_lists_the_changes(start, tmp_path):
    given = script(tmp_path, f"#SBATCH -N 1\nmodule load cuda\n{start} M --max-num-seqs 64 --enforce-eager", "a.slurm")
    found = definition_at(given)
    assert found.command.model == "M" and found.line[0] in ("vllm", "python3")
    with pytest.raises(InputError, match=f"through `{start.split()[0]}`"):
        notes_for_trials(found, simulated=False)
    _, changed = recipe_at(given, {"engine.max-num-seqs": 8, "pace.tpot": "25ms"})
    assert "changes.diff" not in changed.files
    assert "`--max-num-seqs 8`" in str(changed.steps) and "`PERWATT_PACE_MS=25`" in str(changed.steps)


def test_a_value_that_only_a_run_would_show_can_be_exported(tmp_path, monkeypatch):
    text = "GPUS=$(nvidia-smi -L | wc -l)\nN=4\nif grep -q x y; then N=8; fi\nvllm serve M -tp $GPUS --seed $N"
    found = definition_at(script(tmp_path, text))
    assert found.command.flags == {"tensor-parallel-size": "${GPUS}", "seed": "4"}
    assert "$N" in notes_for_trials(found, simulated=True)[-1]
    with pytest.raises(InputError, match=r"(?s)export GPUS=.*export N="):
        notes_for_trials(found, simulated=False)
    monkeypatch.setenv("GPUS", "2")
    monkeypatch.setenv("N", "8")
    found = definition_at(script(tmp_path, text))
    assert found.command.flags == {"tensor-parallel-size": "2", "seed": "8"}
    assert notes_for_trials(found, simulated=False)


def test_commands_that_only_name_an_engine_are_passed_over_and_several_engines_need_a_number(tmp_path):
    text = 'pkill -f "vllm serve"\necho vllm serve X\nvllm serve --help\ndocker pull vllm/vllm-openai\n'
    given = script(tmp_path, text + "docker run -d --name vllm vllm/vllm-openai:v0.30.0 A\nllama-server -m B")
    with pytest.raises(InputError, match="1, 2 could each be"):
        definition_at(given)
    assert [definition_at(f"{given}:{number}").command.model for number in "12"] == ["A", "B"]


BRANCHING = """\
services:
  llm:
    image: vllm/vllm-openai:v0.30.0
    entrypoint:
      - bash
      - -c
      - |
        source /etc/detect.sh
        if [ "$${LINKED:-0}" = 1 ]; then
          exec vllm serve "$$@"
        else
          exec vllm serve --disable-custom-all-reduce "$$@"
        fi
      - --
    command: [M, --max-num-seqs, "64"]
"""


@pytest.mark.slow
def test_a_block_with_branches_gets_its_change_in_the_arguments_that_they_share(tmp_path):
    (path := tmp_path / "c.yaml").write_text(BRANCHING)
    with pytest.raises(InputError, match="inside a condition"):
        notes_for_trials(definition_at(str(path)), simulated=False)
    _, changed = recipe_at(str(path), {"engine.max-num-seqs": 8})
    assert patch(path, changed.files["changes.diff"]) == BRANCHING.replace('"64"', '"8"')


def test_a_script_that_a_service_mounts_is_read_but_not_tried(tmp_path):
    script(tmp_path, 'exec vllm serve M --enforce-eager "$@"')
    (path := tmp_path / "c.yaml").write_text(
        "services: {llm: {image: a/b, entrypoint: /a/run.sh, command: --max-num-seqs 64, volumes: ['.:/a']}}"
    )
    found = definition_at(str(path))
    assert (found.command.model, found.command.flags) == WANTED
    with pytest.raises(InputError, match=r"through run\.sh"):
        notes_for_trials(found, simulated=False)


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; f; f; f; f; f; f; f; }\nf",
        "A=(x x x x x x x x x x)\n" + 'A+=("${A[@]}" "${A[@]}")\n' * 30,
        "A=xxxxxxxxxx\n" + "A+=$A$A\n" * 30,
    ],
)
def test_a_script_that_multiplies_itself_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.setattr("perwatt.deploy.text.shell_walk.MOST_CHARACTERS", 5000)
    with pytest.raises(InputError, match="limit"):
        definition_at(script(tmp_path, f"{text}\nvllm serve M"))


def test_a_damaged_script_is_read_or_refused_with_its_cause(tmp_path):
    draw = random.Random(0)
    for text in RUNNABLE * 25:
        at = draw.randrange(len(text))
        damaged = text[:at] + "".join(draw.choices("'\"\\$(){}[];|&#\n =", k=2)) + text[at + draw.randrange(9) :]
        try:
            assert definition_at(script(tmp_path, damaged)).line
        except InputError as error:
            assert "wrong kind of value" not in str(error), damaged


def test_a_units_script_is_found_beside_it_and_sees_its_variables(tmp_path):
    script(tmp_path, 'exec vllm serve M --enforce-eager --max-num-seqs "${SEQS:-1}"')
    (path := tmp_path / "llm.service").write_text("[Service]\nEnvironment=SEQS=64\nExecStart=/not/here/run.sh\n")
    found = definition_at(str(path))
    assert (found.command.model, found.command.flags) == WANTED
    assert found.obstacles and "beside llm.service" in found.notes[0]
