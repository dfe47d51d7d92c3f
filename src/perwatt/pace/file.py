"""The one file that vLLM loads: `in_vllm.py`, with the text of `rule.py` in place of its import."""

import re
from importlib.resources import files

MODULE = "perwatt_pace"
NAME = f"{MODULE}.py"


def source() -> str:
    rule, in_vllm = (files("perwatt.pace").joinpath(name).read_text("utf-8") for name in ("rule.py", "in_vllm.py"))
    return re.sub(r"^from perwatt\.pace\.rule import .*\n", lambda _: f"{rule}\n", in_vllm, flags=re.MULTILINE)
