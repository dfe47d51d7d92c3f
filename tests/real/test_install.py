import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.real.installed import ENGINES, MODEL

pytestmark = pytest.mark.engines

ROOT = Path(__file__).absolute().parents[2]
COUNT = f"""
import transformers
from perwatt.client.tokenizer import load_tokenizer
text = "Fewer joules per token, with tail latency flat."
print(load_tokenizer({MODEL!r})(text), len(transformers.AutoTokenizer.from_pretrained({MODEL!r}).tokenize(text)))
"""


def output(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout


def test_installing_beside_vllm_changes_none_of_its_packages(tmp_path, monkeypatch):
    """The new environment sees all of vLLM's packages, and shadows any that pip wants in another version."""
    (theirs,) = (ENGINES / "vllm" / "venv").glob("lib/python3*/site-packages")
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (ours,) = (tmp_path / "venv").glob("lib/python3*/site-packages")
    (ours / "vllm.pth").write_text(str(theirs))
    python = tmp_path / "venv" / "bin" / "python"

    def installed():
        return {p["name"]: p["version"] for p in json.loads(output(python, "-m", "pip", "list", "--format", "json"))}

    before = installed()
    output(python, "-m", "pip", "install", "-q", ROOT)
    after = installed()
    assert "vllm" in before and "perwatt" in after.keys() - before.keys()
    assert {name: after[name] for name in before} == before
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The installer has cached the model.
    counted, expected = output(python, "-c", COUNT).split()
    assert counted == expected
