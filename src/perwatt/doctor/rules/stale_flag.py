"""Flags that were removed, that do nothing, or that contradict each other."""

from collections.abc import Iterator

from perwatt.doctor.evidence import Evidence, Launch
from perwatt.doctor.rule import Rule
from perwatt.engines.defaults import engine_default, since, typed
from perwatt.engines.known import ENGINES
from perwatt.engines.setting_rules import invalid
from perwatt.knobs.families import ENGINE
from perwatt.records.finding import Finding, Outcome, RuledOut
from perwatt.records.rig_facts import RigFacts

# vLLM 0.30 has none of these. When each one went is not recorded, so an earlier version gets no verdict on them.
_SPECULATION = "Use `--speculative-config`."
GONE_BY_0_30 = {
    **dict.fromkeys(("speculative-model", "num-speculative-tokens", "ngram-prompt-lookup-max"), _SPECULATION),
    **dict.fromkeys(("max-num-partial-prefills", "max-long-partial-prefills"), "See `--long-prefill-token-threshold`."),
    **dict.fromkeys(("use-v2-block-manager", "num-scheduler-steps", "num-lookahead-slots", "preemption-mode"), ""),
    **dict.fromkeys(("max-seq-len-to-capture", "scheduler-delay-factor", "tokenizer-pool-size"), ""),
    **dict.fromkeys(("disable-async-output-proc", "disable-frontend-multiprocessing", "calculate-kv-scales"), ""),
    "worker-use-ray": "Use `--distributed-executor-backend ray`.",
    "guided-decoding-backend": "Use `--structured-outputs-config`.",
    "enable-reasoning": "`--reasoning-parser` is enough.",
    "rope-scaling": "Use `--hf-overrides`.",
    "task": "Use `--runner` and `--convert`.",
}
INSTEAD = {
    "swap-space": "The engine recomputes, and never swaps.",
    "disable-log-requests": "Requests are logged only with `--enable-log-requests`.",
    "cuda-graph-max-bs": "Use `--cuda-graph-max-bs-decode`.",
    "disable-cuda-graph": "Use `--disable-decode-cuda-graph --disable-prefill-cuda-graph`.",
    "enable-dp-attention": "Use `--attn-dp-size N` in place of it and `--dp-size N`.",
}
SHARES = ("gpu-memory-utilization", "mem-fraction-static")
ON_BY_DEFAULT_SINCE = {"enable-chunked-prefill": (0, 8), "enable-prefix-caching": (0, 8), "async-scheduling": (0, 14)}


def stale_flag(evidence: Evidence) -> Iterator[Outcome]:
    launch = evidence.launch
    if launch.engine is None or not launch.flags or evidence.simulated:
        return
    facts = RigFacts(engine=launch.engine, version=launch.version, command=(launch.engine,))
    name = "vLLM" if launch.engine == "vllm" else launch.engine
    version = f"{name} {launch.version}" if launch.version else f"the newest {name}"
    fatal = {} if launch.started else _removed(launch, facts)
    if fatal and launch.unversioned_image and not (launch.version or launch.refused):
        text = f"The image's tag does not say which {name} it holds. {' '.join(fatal.values())}"
        advice = f"Remove {_listed(fatal)} before you move to a newer image."
        yield Finding(code="stale-flag", severity="note", evidence=text, advice=advice)
    elif fatal:
        yield Finding(
            code="stale-flag",
            severity="problem",
            confidence="certain" if launch.version or launch.refused else "likely",
            evidence=f"With this command {version} will not start. {' '.join(fatal.values())}",
            advice=f"Remove {_listed(fatal)}.",
        )
    kept = {ENGINE.knob(flag): value for flag, value in launch.flags.items() if flag not in fatal}
    if conflict := None if launch.started else invalid(kept, facts) or _conflict(launch):
        advice = 'Change one of them, then check again with `perwatt doctor --command "..."`.'
        yield Finding(code="stale-flag", severity="problem", evidence=f"Flags conflict. {conflict}", advice=advice)
    if percent := next((flag for flag in SHARES if (launch.number(flag) or 0) > 1), None):
        text = f"`--{percent}` is a share of the GPU's memory, so it can't be {launch.number(percent):g}."
        yield Finding(code="stale-flag", severity="problem", evidence=text, advice="Give at most 1, such as 0.9.")
    idle = {flag: text for flag, text in _needless(launch, facts) if ENGINE.knob(flag) not in (evidence.chosen or {})}
    if idle := {flag: text for flag, text in idle.items() if flag not in fatal}:
        yield Finding(
            code="stale-flag",
            severity="note",
            evidence=f"On {version}: {' '.join(idle.values())}",
            advice=f"The engine runs the same without {_listed(idle)}." if not launch.repeated else "Keep one of each.",
        )
    if not (fatal or conflict or percent or idle):
        yield RuledOut(
            code="stale-flag", evidence=f"No flag is known to be removed, redundant or in conflict on {version}."
        )


def repeated_entry_point(evidence: Evidence) -> Iterator[Outcome]:
    if (words := evidence.launch.repeats_entry_point) and not evidence.launch.started:
        yield Finding(
            code="repeated-entry-point",
            severity="problem",
            evidence=f"The image's entry point already starts the server, so vLLM takes `{words}` for arguments and "
            "will not start.",
            advice=f"Remove `{words}`, so that the arguments begin with the model.",
        )


def _listed(flags: dict[str, str]) -> str:
    return ", ".join(f"`--{flag}`" for flag in flags)


def _removed(launch: Launch, facts: RigFacts) -> dict[str, str]:
    removed, found = ENGINES[launch.engine or "vllm"].removed, {}
    for flag in launch.flags or {}:
        if flag in removed and (flag in launch.refused or since(facts, *map(int, removed[flag].split(".")))):
            found[flag] = f"`--{flag}` was removed in {removed[flag]}. {INSTEAD.get(flag, '')}".strip()
        elif launch.engine == "vllm" and flag in GONE_BY_0_30 and (flag in launch.refused or since(facts, 0, 30)):
            found[flag] = f"`--{flag}` was removed. {GONE_BY_0_30[flag]}".strip()
        elif flag in launch.refused:
            found[flag] = f"It does not know `--{flag}`."
    return found


def _conflict(launch: Launch) -> str | None:
    if launch.has("headless") and launch.number("api-server-count"):
        return "`--headless` starts no API server, so vLLM refuses `--api-server-count` with it."
    return None


def _needless(launch: Launch, facts: RigFacts) -> Iterator[tuple[str, str]]:
    removed = ENGINES[launch.engine or "vllm"].removed
    for flag, value in (launch.flags or {}).items():
        if flag in launch.repeated:
            yield flag, f"`--{flag}` is given twice with different values, and only the last counts."
        elif flag in removed:
            yield flag, f"`--{flag}` is accepted, but {removed[flag]} and later refuse it."
        elif launch.engine == "vllm" and value is True and flag in ON_BY_DEFAULT_SINCE:
            if since(facts, *ON_BY_DEFAULT_SINCE[flag]):
                yield flag, f"`--{flag}` is on by default."
        elif flag == "api-server-count":
            if since(facts, 0, 15) and typed(value) == launch.data_parallel:
                yield flag, "`--api-server-count` defaults to the data-parallel size."
        elif not isinstance(value, bool) and typed(value) == engine_default(flag, facts):
            yield flag, f"`--{flag} {value}` is the default."
    if launch.has("kv-cache-memory-bytes") and launch.has("gpu-memory-utilization"):
        yield "gpu-memory-utilization", "`--kv-cache-memory-bytes` overrides `--gpu-memory-utilization`."
    if launch.has("enforce-eager") and launch.has("cudagraph-capture-sizes"):
        yield "cudagraph-capture-sizes", "`--enforce-eager` turns CUDA graphs off, whatever sizes are given."


RULES = [
    Rule(stale_flag, ("stale-flag",), checks_commands=True),
    Rule(repeated_entry_point, ("repeated-entry-point",), checks_commands=True),
]
