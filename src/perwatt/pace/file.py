"""The files that an engine loads: this package as one module, and the entry points that name it as a plugin."""

import hashlib
import re
from functools import cache
from importlib import resources

MODULE = "perwatt_pace"  # also the plugin's name, for VLLM_PLUGINS and SGLANG_PLUGINS
NAME = f"{MODULE}.py"
PLUGIN_FOLDER = f"{MODULE}-1.dist-info"
MOUNTED = (NAME, PLUGIN_FOLDER)  # what a container needs of the folder
PARTS = ("rule", "support", "options", "metrics", "latency", "loop", "hooks", "startup", "in_vllm", "in_sglang")

HEADER = f'''"""Paces the decoding of vLLM or SGLang, to save energy. It needs only Python and the engine.

    PYTHONPATH=THIS_FOLDER PERWATT_PACE_MS=25 vllm serve MODEL

The engine loads it as a plugin, so {PLUGIN_FOLDER} must lie beside it. If VLLM_PLUGINS or SGLANG_PLUGINS is
set, it must name {MODULE}. Where pacing is not safe, and after any fault, the engine runs at full speed.

PERWATT_PACE_MS            the time a token of a streamed request; with 0, only requests that ask are paced
PERWATT_PACE_UNSTREAMED=1  also pace the requests that are not streamed, and those that offer tools
PERWATT_PACE_FIXED=1       ignore a request's own perwatt_pace_ms
PERWATT_PACE_CONTROL       a file with {{"tpot_ms": 25, "expires": UNIX_SECONDS}}, which replaces PERWATT_PACE_MS
"""
'''
ENTRY_POINTS = f"""[vllm.general_plugins]
{MODULE} = {MODULE}:register_vllm

[sglang.srt.plugins]
{MODULE} = {MODULE}:register_sglang
"""


@cache
def source() -> str:
    texts = (resources.files("perwatt.pace").joinpath(f"{part}.py").read_text("utf-8") for part in PARTS)
    return "\n\n".join([HEADER, *(re.sub(r"^from perwatt\.pace\.\w+ import .*\n", "", t, flags=re.M) for t in texts)])


def digest() -> str:
    """It goes into names, so that a newer release never changes the files that a running server loads."""
    return hashlib.sha256(source().encode()).hexdigest()[:6]


def plugin_files() -> dict[str, str]:
    """The text of each file, by its path inside the folder that goes on PYTHONPATH."""
    return {
        NAME: source(),
        f"{PLUGIN_FOLDER}/METADATA": f"Metadata-Version: 2.1\nName: {MODULE}\nVersion: 1\n",
        f"{PLUGIN_FOLDER}/entry_points.txt": ENTRY_POINTS,
    }
