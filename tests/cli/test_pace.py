import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from perwatt.pace import file

SERVER = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"words": sys.argv[1:], "env": dict(os.environ), "pid": os.getpid()}}))
sys.exit(7)
"""


@pytest.fixture
def pace(tmp_path):
    (tmp_path / "vllm").write_text(SERVER)
    (tmp_path / "vllm").chmod(0o755)
    env = os.environ | {"XDG_DATA_HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def run(line):
        words = [sys.executable, "-m", "perwatt", "pace", *shlex.split(line)]
        process = subprocess.Popen(words, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        process.out, process.err = process.communicate(timeout=60)
        return process

    return run


def test_the_server_takes_the_place_of_perwatt_with_the_file_on_its_path(pace):
    done = pace("25ms --fixed --unstreamed -- PYTHONPATH=/mine vllm serve M --middleware my.Auth")
    server = json.loads(done.out)
    assert (done.returncode, server["pid"]) == (7, done.pid)
    assert " ".join(server["words"]) == "serve M --middleware my.Auth"
    folder, mine = server["env"]["PYTHONPATH"].split(":")
    assert ({name: Path(folder, name).read_text() for name in file.plugin_files()}, mine) == (
        file.plugin_files(),
        "/mine",
    )
    assert [server["env"][f"PERWATT_PACE_{name}"] for name in ("MS", "FIXED", "UNSTREAMED")] == ["25", "1", "1"]


def test_a_container_gets_the_file_mounted_read_only(pace):
    words = shlex.split(pace("0.1s --dry-run -- docker run --gpus all vllm/vllm-openai:v0.30.0 --model M").out)
    options = words[: words.index("vllm/vllm-openai:v0.30.0")]
    outside, inside, mode = options[options.index("--volume") + 1].split(":")
    assert (Path(outside).read_text(), inside, mode) == (file.source(), "/opt/perwatt/perwatt_pace.py", "ro")
    assert {"PYTHONPATH=/opt/perwatt", "PERWATT_PACE_MS=100"} <= set(options)


def test_a_server_with_a_scheduler_of_its_own_runs_unchanged_after_a_warning(pace):
    done = pace("25ms -- vllm serve M --scheduler-cls my.Scheduler")
    assert json.loads(done.out)["words"] == ["serve", "M", "--scheduler-cls", "my.Scheduler"]
    assert "off, serving at full speed" in done.err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("25 -- vllm serve M", "needs a unit"),
        ("2s -- vllm serve M", "from 0 (full speed) to 1s"),
        ("25ms", "Give the server's command after --"),
        ("25ms vllm serve M", "Put -- before the engine's command: perwatt pace TIME"),
        ("25ms -- llama-server -m m.gguf", "this is llama.cpp"),
        ("25ms -- env -i vllm serve M", "`env -i` drops"),
        ("25ms -- sudo -u llm vllm serve M", "`sudo` drops"),
        ("25ms -- /nowhere/vllm serve M", "Can't start `/nowhere/vllm`"),
    ],
)
def test_a_bad_line_starts_nothing_and_names_its_cause(pace, line, cause):
    done = pace(line)
    assert (done.returncode, done.out) == (2, "")
    assert cause in done.err


@pytest.mark.parametrize(("stages", "paced"), [(1, True), (2, False)])
def test_a_dry_run_warns_that_pipeline_parallelism_is_not_paced(pace, stages, paced):
    done = pace(f"25ms --dry-run -- vllm serve M -pp {stages}")
    assert ("PERWATT_PACE_MS" in done.out, "Pipeline parallelism" in done.err) == (paced, not paced)
