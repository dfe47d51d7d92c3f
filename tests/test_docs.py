"""Every `perwatt` command in the docs is run, page by page, with stand-ins for its engine, GPUs and files.

A real measurement is shortened, and a real tune stops at its plan. A command that would reach past what the test
started (a Ray cluster, another host, any engine on this machine) only has its flags checked.
"""

import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from perwatt.cli.app import app
from perwatt.engines.address import free_port
from tests.standins.server import scripted
from tests.study.scrapes import scrape

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
WHOLE = {"--verbose", "--json", "--as", "--markdown"}  # Any other answer is short.
LONGEST_ANSWER = 45  # lines
POWER_LOG = (
    "timestamp, power.draw [W], clocks.current.sm [MHz], utilization.gpu [%]\n2026/01/02 03:04:05, 47, 2500, 96\n"
)
FILES = {
    "requests.csv": "timestamp,input_tokens,output_tokens\n0,30,2\n0.05,40,7\n",
    "requests.jsonl": json.dumps({"custom_id": "a", "prompt": "Say hello"}) + "\n",
    "day.csv": "timestamp,input_tokens,output_tokens\n" + "".join(f"{n * 2},4000,40\n" for n in range(600)),
    "before.prom": "2026-01-02 03:04:00\n" + scrape([], []),
    "after.prom": "2026-01-02 03:05:00\n" + scrape([300] * 90, [20] * 90),
    "gpu.txt": POWER_LOG,
    "head/gpu.csv": POWER_LOG,
    "worker/gpu.csv": POWER_LOG,
    "vllm.log": "INFO 01-02 03:04:05 [loggers.py:1] Engine 000: Avg prompt throughput: 9.0 tokens/s, Avg generation "
    "throughput: 90.0 tokens/s, Running: 2 reqs, Waiting: 0 reqs, GPU KV cache usage: 1.0%\n",
}


def steps(text):
    """A page's YAML blocks and commands, in order."""
    for match in re.finditer(r"^```(\w*)\n((?s:.*?))^```|((?:^    .*\n)+)", text, re.M):
        if match[1] == "yaml":
            yield match[2]
        for line in (match[2] or match[3]).replace("\\\n", " ").splitlines():
            if command := re.match(r"\s*(?:\$ )?(?:sudo (?:\S+ )*?)?perwatt(?:\)\")? (\w.*)", line):
                yield shlex.split(command[1], comments=True)


def shortened(words):
    simulated = "--simulate" in words or any(
        "simulate:" in Path(w).read_text() for w in words[1:2] if w.endswith(".yaml")
    )
    if words[0] == "watch":
        return ["--port", "0", "--period", "0.1s", "--duration", "0.1s"]
    if words[0] == "govern" and "--from" not in words:
        return ["--duration", "1m"] if simulated else ["--port", "0", "--period", "0.1s", "--duration", "0.2s"]
    if words[0] == "pace":  # or the server would take this process's place
        return ["--dry-run"]
    if words[0] == "tune":
        return ["--budget", "12m"] if simulated else ["--dry-run"]
    if words[0] == "sweep":
        return ["--duration", "5s"] if simulated else ["--duration", "0.3s", "--warmup", "0", "--rates", "20"]
    if words[0] == "bench" and not simulated:
        length = ["--requests", "4"] if "--requests" in words else ["--duration", "0.3s"]
        return [*length, "--warmup", "0", *["--rate", "20"] * ("auto" in words)]
    return ["--duration", "0.3s"] * (words[0] == "doctor")


def run(words, engine_command):
    if words[0] == "route":
        command = [sys.executable, "-m", "perwatt", *words, "--port", "0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as router:
            listening = router.stdout.readline()
            router.terminate()
        return listening and router.returncode == 0, words
    result = CliRunner().invoke(
        app, [*words, *shortened(words), *(["--", *engine_command] if engine_command else [])], catch_exceptions=False
    )
    if not WHOLE & set(words) and words[0] not in ("pace", "watch") and words[:2] != ["govern", "--from"]:
        lines = result.stdout.splitlines()
        assert len(lines) <= LONGEST_ANSWER and max(map(len, lines), default=0) <= 100, result.stdout
    return result.exit_code == 0, result.output


@pytest.mark.parametrize("page", [p for p in PAGES if any(steps(p.read_text()))], ids=lambda page: page.name)
def test_a_pages_commands_run(page, standins, nvml, tmp_path, monkeypatch):
    nvml.add(), nvml.add()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANY_FLAG", "1")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (standins / "python").write_text('#!/bin/sh\nshift 2\nexec sglang "$@"\n')
    (standins / "python").chmod(0o755)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(ROOT / "benchmarks" / "studies", "benchmarks/studies")
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    with scripted(token_s=0.0002) as one, scripted() as two:
        text = re.sub(r"http://(127.0.0.1|localhost):8000", one.url, page.read_text())
        text = text.replace("http://127.0.0.1:8001", two.url).replace("-p 8000:", f"-p {free_port()}:")
        last_yaml = ""
        for step in steps(text):
            if isinstance(step, str):
                last_yaml = step
                continue
            words, engine_command = (
                (step[: step.index("--")], step[step.index("--") + 1 :]) if "--" in step else (step, [])
            )
            for name in (word for word in words[1:2] if word.endswith(".yaml") and not Path(word).exists()):
                Path(name).write_text(last_yaml)
            elsewhere = any("://" in word and word not in (one.url, two.url) for word in words)
            looks_around = words[0] == "doctor" and not {
                "--url",
                "--command",
                "--card",
                *FILES,
                "head/",
                "sparks",
            } & set(words)
            if elsewhere or looks_around or "--ray" in words:
                assert typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
            else:
                succeeded, output = run(words, engine_command)
                assert succeeded, output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readmes_example_gives_the_answer_that_it_shows_and_a_diff_that_applies(perwatt, tmp_path):
    readme = (ROOT / "README.md").read_text()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with (tmp_path / "day.csv").open("w") as day:
        subprocess.run([sys.executable, "examples/make_day.py"], cwd=tmp_path, stdout=day, check=True)
    (words,) = (step for step in steps(readme) if "--from" in step)
    lines = perwatt(*words).stdout.splitlines()
    shown = re.search(r"```text\n(.*?)```", readme, re.S)[1].splitlines()
    assert lines[: len(shown)] == shown
    assert len(lines) <= LONGEST_ANSWER and max(map(len, lines)) <= 100
    with (tmp_path / "tuned/recipe/changes.diff").open() as diff:
        subprocess.run(["patch", "-p1"], cwd=tmp_path / "examples", stdin=diff, check=True)
    assert "PERWATT_PACE_MS" in (tmp_path / "examples/compose.yaml").read_text()


@pytest.mark.parametrize("script", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda script: script.stem)
def test_a_benchmark_still_finds_all_that_it_imports(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    try:
        assert importlib.import_module(f"benchmarks.{script.stem}").__doc__
    except ModuleNotFoundError as missing:
        if missing.name not in ("optuna", "aiohttp"):  # `make test-lowest` installs only what users get
            raise
        pytest.skip(f"{missing.name} is for development")
