"""docs/architecture.md names only what exists, and its two examples work."""

import re
from pathlib import Path

from perwatt.doctor.rule import all_rules
from perwatt.tune.propose import STRATEGIES
from perwatt.tune.tuner import Tuner
from tests.doctor.pastes import ask, codes
from tests.tune.scripted_rig import ScriptedRig, study_of

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "perwatt"
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def example(name):
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if name in block)
    exec(code, names := {})
    return names[name]


def test_every_path_that_it_names_exists():
    paths = re.findall(r"`(\w[\w/]*(?:/|\.py))`", PAGE)
    assert paths and [path for path in paths if not (ROOT / path).exists() and not any(SOURCE.rglob(path))] == []


def test_its_strategy_chooses_the_next_trials(tmp_path, monkeypatch):
    monkeypatch.setattr("perwatt.tune.propose.STRATEGIES", [example("last_values"), *STRATEGIES])
    tuner = Tuner(study_of({"engine.max-num-seqs": [8, 16], "gpu.clock": [1500, 1200]}), ScriptedRig(dict), tmp_path)
    tuner.begin()
    for _ in range(2):
        tuner.try_out(tuner.next_trial())
    tried = [run.settings for run in tuner.history.runs]
    assert {"engine.max-num-seqs": 16} in tried and {"gpu.clock": 1200} in tried


def test_its_rule_finds_its_fault(monkeypatch):
    rules = (*all_rules(), *example("RULES"))
    monkeypatch.setattr("perwatt.doctor.diagnose.all_rules", lambda: rules)
    found = ["one-slot" in codes(ask(command=f"vllm serve Qwen/Qwen3-8B --max-num-seqs {n}")) for n in (1, 2)]
    assert found == [True, False]
