"""The fidelity gate on real engines. The first command is the baseline, and each other is compared with it.

python -m benchmarks.fidelity compare "llama-server -m f16.gguf" "llama-server -m q8_0.gguf" ...
python -m benchmarks.fidelity add-noise MODEL_FOLDER NEW_FOLDER 0.1     noise of a tenth of each matrix's deviation
"""

import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.choose import open_rig
from perwatt.tune.fidelity import compare, fidelity_text, judge_fidelity, write_reference
from perwatt.workload.natural import task


def compare_commands(*commands):
    reference = None
    for command in commands:
        study = Study(engine=Target(command=tuple(shlex.split(command))), workload={"main": RequestClass()})
        with tempfile.TemporaryDirectory() as logs, open_rig(study, Path(logs), tuning=True, say=print) as rig:
            rig.apply({})
            began_s = rig.now_s()
            if reference is None:
                reference = write_reference(rig, study) or sys.exit("The baseline gives no logprobs.")
                print(f"{command}\n  against itself, a KL divergence of {reference.own_kl:.6f}")
            else:
                found = compare(rig, reference)
                refusal = judge_fidelity(found, {"engine.dtype": "other"}, rig.facts, named=False)
                print(f"{command}\n  {f'refused. {refusal}' if refusal else f'passes, with {fidelity_text(found)}'}")
            took_s = rig.now_s() - began_s
            (text,) = rig.generate([[{"role": "user", "content": task("sample")}]], {"max_tokens": 50})
            print(f"  That took {took_s:.0f} s. It writes: {text!r}", flush=True)


def add_noise(source, target, share):
    """For one safetensors file in bfloat16, which is the upper half of a float32."""
    shutil.copytree(source, target)
    path, draws = Path(target, "model.safetensors"), np.random.default_rng(0)
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for name, tensor in json.loads(data[8:start]).items():
        if name.endswith("proj.weight"):
            first, last = tensor["data_offsets"]
            halves = np.frombuffer(data, np.uint16, (last - first) // 2, start + first)
            values = (halves.astype(np.uint32) << 16).view(np.float32)
            values += float(share) * values.std() * draws.standard_normal(len(values), np.float32)
            halves[:] = values.view(np.uint32) >> 16
    path.write_bytes(data)


if __name__ == "__main__":
    actions = {"compare": compare_commands, "add-noise": add_noise}
    if len(sys.argv) < 4 or sys.argv[1] not in actions:
        sys.exit(__doc__)
    actions[sys.argv[1]](*sys.argv[2:])
