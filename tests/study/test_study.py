"""Study files and their flag form, through the same code as `bench` and `tune`."""

import shlex
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from perwatt.cli.study_options import TuneCommand, given_study
from perwatt.inputs.yaml_values import convert, parse_yaml
from perwatt.records.errors import InputError
from perwatt.records.study import Study
from perwatt.study.flags import study_from
from perwatt.study.goal import resolve_goal

STUDY = """
engine:
  command: vllm serve Qwen/Qwen3-8B --max-model-len 32768
workload:
  chat: {rate: 4, prompt_tokens: 200, output_tokens: 150, slo: {ttft_p95: 2s}}
  code: {trace: requests.csv}
goal: chat.ttft_p95
tolerance: 15%
duration: 90s
budget: 1h30m
knobs:
  engine.max-num-batched-tokens: [512, 2048]
  client.chat.priority: [high]
"""
app, made = typer.Typer(), []


@app.command(cls=TuneCommand)
def make(context: typer.Context):
    made.append(given_study(context))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def study_of(flags="", text=None):
    if text is not None:
        Path("study.yaml").write_bytes(text.encode())
    flags, _, command = flags.partition("-- ")
    args = ["study.yaml"] * (text is not None) + shlex.split(flags)
    result = CliRunner().invoke(app, [*args, "--", *shlex.split(command)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return made.pop()


def test_a_study_file_is_read_in_seconds_and_shares(tmp_path):
    study = study_of(text=STUDY)
    assert study.engine.command == ("vllm", "serve", "Qwen/Qwen3-8B", "--max-model-len", "32768")
    assert (study.duration_s, study.budget_s, study.tolerance) == (90, 5400, 0.15)
    assert study.workload["chat"].slo == {"ttft_p95": 2}
    assert study.workload["code"].trace == str(tmp_path / "requests.csv")


def test_flags_make_the_same_study_as_a_file():
    text = "engine: {url: 'http://h:1'}\nworkload: {main: {rate: 2, slo: {tpot_p95: 50ms}}}\nknobs: {env.A: [1, x]}"
    assert study_of("--url h:1 --rate 2 --slo tpot_p95=50ms --knob env.A=1,x") == study_of(text=text)


def test_the_defaults_are_eight_streams_for_a_minute():
    study = study_of("-- vllm serve M")
    assert (study.workload["main"].concurrency, study.load.duration_s, study.load.warmup_s) == (8, 60, 5)
    assert (study.tolerance, study.min_gain, study.budget_s) == (0.1, 0.02, None)


def test_a_flag_overrides_the_file():
    study = study_of("--requests 5 --url h:1 --knob engine.max-num-batched-tokens=64", STUDY)
    assert (study.load.requests, study.load.duration_s, study.engine.command) == (5, None, ())
    assert study.knobs["engine.max-num-batched-tokens"] == [64]


def test_knob_values_keep_their_types():
    study = study_of("--url h --knob 'engine.x=1,1,0.5,true,on,unset,{method: mtp, n: 2}' --knob gpu.clock=900MHz")
    assert study.knobs == {"engine.x": [1, 0.5, True, "on", "unset", {"method": "mtp", "n": 2}], "gpu.clock": [900]}


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("goal", "Goal").replace("prompt_tokens", "Prompt-Tokens").replace("high", "HIGH"),
        lambda text: text.replace("90s", "1.5 min").replace("15%", "0.15").replace("[high]", "high"),
        lambda text: text.replace("command: vllm serve", "command: |\n    vllm serve \\\n     "),
        lambda text: text.replace("vllm serve", "vllm serve \\\n     "),
    ],
)
def test_a_study_as_people_type_it_is_the_same_study(retype):
    assert study_of(text=retype(STUDY)) == study_of(text=STUDY)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rate", "rte", 'study.yaml: workload.chat has no key "rte". Did you mean "rate"?'),
        ("budget", "budgte", 'study.yaml has no key "budgte". Did you mean "budget"?'),
        ("90s", "90", 'study.yaml: duration: "90" needs a unit, such as 90ms, 90s or 90m.'),
        ("2s}", "2 sek}", 'study.yaml: workload.chat.slo.ttft_p95: "2 sek" is not a time.'),
        ("ttft_p95: ", "ttft95: ", 'Did you mean "ttft_p95"?'),
        ("15%", "15", "Did you mean 15%?"),
        ("rate: 4", "rate: -4", "workload.chat.rate must be above 0"),
        ("rate: 4", "rate: 4, concurrency: 2", "both a rate and a concurrency"),
        ("goal: chat", "goal: caht", 'no class "caht". Did you mean "chat"?'),
        ("client.chat", "client.cht", 'Did you mean "client.chat.priority"?'),
        ("engine.max", "max", 'Did you mean "engine.max-num-batched-tokens"?'),
        ("[high]", "[urgent]", "Choose from: high, low."),
        ("client.chat.priority", "env.HF_TOKEN", "holds a secret"),
        ("goal:", "budget: 1h\ngoal:", 'line 11: "budget" is given twice'),
        ("32768", "32768 > log &", "needs a shell"),
        ("32768", "$NOT_SET_ANYWHERE", "$NOT_SET_ANYWHERE, which is not set"),
        ("  chat:", "\tchat:", "spaces, not tabs"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_fix(old, new, message):
    with pytest.raises(InputError) as refusal:
        study_of(text=STUDY.replace(old, new, 1))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "No engine is given"),
        ("--url h --concurrency 1.5", '--concurrency must be a plain whole number, not "1.5"'),
        ("--url h --rate nan", "--rate must be a plain number"),
        ("--url h --goal speed", '--goal: "speed" is not a goal'),
        ("--url h --knob gpu.powerlimit=1", 'Did you mean "gpu.power-limit"?'),
        ("--url h --duration 1s --requests 2", "not both"),
        ("--url h --knob engine.x=1 8", "write the values as A,B"),
        ("--url ftp://h", "is not a URL"),
        ("--url h -- vllm serve M", "Give one engine"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(flags, message):
    with pytest.raises(InputError) as refusal:
        study_of(flags)
    assert message in str(refusal.value)


def test_variables_in_a_command_expand_as_in_a_shell(monkeypatch):
    monkeypatch.setenv("M", 'a "b"')
    study = study_of(text="""engine:\n  command: vllm serve $M --x "${M}/c" --y '$M'""")
    assert study.engine.command[2:] == ('a "b"', "--x", 'a "b"/c', "--y", "$M")


@pytest.mark.parametrize(
    "text",
    [
        "[" * 5000,
        "a: &a [*a]",
        "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)),
        "#" * 2_000_000,
    ],
    ids=["deep", "endless", "expanding", "large"],
)
@pytest.mark.slow
def test_yaml_past_a_limit_is_refused(text):
    with pytest.raises(InputError, match="limit"):
        parse_yaml(text, "study.yaml")


KEYS = st.sampled_from(["engine", "command", "workload", "rate", "slo", "prompt_tokens", "knobs", "budget", "gpus", 1])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)


@given(st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner)))
def test_any_data_gives_a_study_or_a_message(data):
    try:
        assert isinstance(convert(data, Study, "study.yaml"), Study)
    except InputError as refusal:
        assert str(refusal).startswith("study.yaml")


def test_the_goal_is_energy_where_it_can_be_measured():
    study = study_of("--url h")
    assert [resolve_goal(study, sensor).metric.name for sensor in (True, False)] == ["energy", "throughput"]
    with pytest.raises(InputError, match="no GPU's energy can be measured"):
        resolve_goal(study_of("--url h --goal energy"), measures_energy=False)


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("--url h:1 --url h:2", None, "one server, and `perwatt route` joins several"),
        ("--url h:1 http://h:2", None, "one server"),
        ("--url h:1 --trace a.csv --trace b.csv", None, "--trace is given 2 times"),
        ("--simulate l4 --duration 9d --warmup 2d", None, "264 h, warm-up included.*limit of 240 h"),
        ("--url h:1 --stall 99999999999999999999d", None, "limit of 10,000 days"),
        ("--url h:1", "seed: !!timestamp soon", 'line 1: "soon" is no timestamp'),
        ("--url h:1", "seed: !!int ''", "line 1.*is no int"),
        ("--url h:1", 'workload: {a: {trace: "a\\0b"}}', "NUL"),
    ],
)
def test_what_would_be_dropped_or_would_never_end_is_refused(flags, text, message):
    with pytest.raises(InputError, match=message):
        study_of(flags, text)


def test_a_list_may_be_given_in_several_flags():
    study = study_of("--url h:1 --slo ttft_p95=1s --slo tpot_p95=20ms --gpus 0 --gpus 1")
    assert (study.workload["main"].slo, study.gpus) == ({"ttft_p95": 1, "tpot_p95": 0.02}, ("0", "1"))


def test_too_many_values_are_refused_before_the_rest_is_read(monkeypatch):
    monkeypatch.setattr("perwatt.inputs.yaml_nodes.MAX_VALUES", 10)
    with pytest.raises(InputError, match="limit of 10 values"):
        parse_yaml("- 1\n" * 20 + "]: what would be an error", "many.yaml")


def test_an_slo_that_names_a_class_changes_only_that_limit(tmp_path):
    workload = "{chat: {slo: {ttft_p95: 1s}}, agent: {slo: {ttft_p95: 2s, e2e_p95: none}}}"
    (file := tmp_path / "two.yaml").write_text(f"engine: {{simulate: h200, model: qwen3-8b}}\nworkload: {workload}")
    classes = study_from(file, [], [], {"slo": ["agent.ttft_p95=9s"]}).workload
    assert (classes["chat"].slo, classes["agent"].slo) == ({"ttft_p95": 1}, {"ttft_p95": 9, "e2e_p95": None})
    for slo, cause in [("ttft_p95=9s", "Name the class"), ("bot.ttft_p95=9s", "no class"), ("chat.tft=9s", "tft")]:
        with pytest.raises(InputError, match=cause):
            study_from(file, [], [], {"slo": [slo]})
