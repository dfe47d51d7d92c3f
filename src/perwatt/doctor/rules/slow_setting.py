"""The engine is started with a setting that is known to slow it."""

from collections.abc import Iterator

from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.knobs.families import ENGINE, ENV
from perwatt.records.finding import Finding, Outcome

_NO_GRAPHS = "turns CUDA graphs off, so the host launches every kernel itself. Small batches may decode at half speed."
FLAGS = dict.fromkeys(("enforce-eager", "disable-cuda-graph", "disable-decode-cuda-graph"), _NO_GRAPHS)
VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "makes the host wait for each kernel. It is for debugging, and may halve the speed.",
    "VLLM_TRACE_FUNCTION": "logs every function call. It is for debugging, and slows the engine many times over.",
}
UNTUNED_KERNELS = ("awq", "gptq")
_LET_VLLM_CHOOSE = "Remove `--quantization`: vLLM reads it from the checkpoint, and picks the fastest kernel."


def slow_setting(evidence: Evidence) -> Iterator[Outcome]:
    launch, chosen = evidence.launch, evidence.chosen or {}
    if evidence.same_time and not evidence.gpus:  # The engine may be on a CPU, where none of these matters.
        return
    if kernel := evidence.signs.get("forced-kernel"):
        text = f"The log says that `--quantization {kernel}` forced the slow kernel, though the model can use Marlin's."
        yield Finding(code="slow-setting", severity="problem", evidence=text, advice=_LET_VLLM_CHOOSE)
    elif launch.engine == "vllm" and (kernel := (launch.flags or {}).get("quantization")) in UNTUNED_KERNELS:
        text = f"`--quantization {kernel}` may force a kernel that is several times slower than Marlin's."
        yield Finding(
            code="slow-setting", severity="note", confidence="possible", evidence=text, advice=_LET_VLLM_CHOOSE
        )
    if precision := evidence.signs.get("no-native-fp8"):
        text = f"The log says that this GPU can't compute in {precision}, so those weights save memory but no compute."
        advice = "Prompts and large batches may be slower than with 16 bits. `perwatt bench` compares the two."
        yield Finding(code="slow-setting", severity="note", evidence=text, advice=advice)
    for flag, effect in FLAGS.items():
        if launch.has(flag) and ENGINE.knob(flag) not in chosen:
            advice = "Remove it, unless the engine runs on a CPU or has no memory to spare."
            yield Finding(code="slow-setting", severity="note", evidence=f"`--{flag}` {effect}", advice=advice)
    for name, effect in VARIABLES.items():
        if launch.is_on(name) and ENV.knob(name) not in chosen:
            yield Finding(code="slow-setting", severity="note", evidence=f"`{name}=1` {effect}", advice="Remove it.")


RULES = [Rule(slow_setting, ("slow-setting",), "machine", checks_commands=True)]
