"""How much of each ceiling a token rate uses: memory bandwidth, compute, and the link between GPUs."""

from msgspec import Struct

from perwatt.doctor.commands import CEILINGS
from perwatt.doctor.evidence import Evidence
from perwatt.hardware.ceilings import all_reduces, compute_step_s, link_bytes, memory_step_s
from perwatt.hardware.gpus import Profile, find_gpus, profile_of
from perwatt.hardware.models import known_model
from perwatt.hardware.shape import ModelShape
from perwatt.records.errors import InputError
from perwatt.records.finding import Undecided

BATCHES = [2**power for power in range(13)]


class Usage(Struct, frozen=True, kw_only=True):
    """Each share is of one GPU's time, or of its link."""

    gpu: Profile
    model: ModelShape
    gpus: int  # in tensor parallel
    replicas: int
    tokens_per_s: float  # of one replica
    batch: float
    batch_assumed: bool
    memory: float
    compute: float
    link: float
    link_latency: float
    link_bytes_per_s: float


def model_of(evidence: Evidence) -> ModelShape | None:
    for name in (evidence.model, evidence.launch.model, evidence.benchmark and evidence.benchmark.model):
        try:
            if name and (shape := known_model(name)):
                return shape
        except InputError:
            continue  # a config.json that can't be sized; `--model` is checked, and says why
    return None


def gpu_of(evidence: Evidence) -> Profile | None:
    if evidence.profile:
        return find_gpus(evidence.profile)[0]
    gpus = sorted(evidence.gpu_states, key=lambda gpu: gpu.is_idle)
    return next(filter(None, (profile_of("NVIDIA GB10" if gpu.seems_gb10 else gpu.info.name) for gpu in gpus)), None)


def usage_of(evidence: Evidence) -> Usage | Undecided:
    model, gpu, (output_rate, prompt_rate) = model_of(evidence), gpu_of(evidence), _token_rates(evidence)
    if not (model and gpu and output_rate):
        needs = {"the model": model, "a token rate": output_rate, "the kind of GPU": gpu}
        *first, last = (name for name, known in needs.items() if not known)
        missing = f"{', '.join(first)} and {last}" if first else last
        return Undecided(
            code="memory-bound",
            missing=f"To set memory, compute and link against their ceilings takes {missing}.",
            command=CEILINGS + ("" if gpu else " --card PROFILE"),
        )
    gpus, replicas = _layout(evidence)
    output_rate, prompt_rate = output_rate / replicas, prompt_rate / replicas
    seen = _batch(evidence)
    context = _context(evidence)

    def memory(batch: float) -> float:
        return output_rate / batch * memory_step_s(gpu, model, gpus, batch, context)

    batch = max(1, seen / replicas) if seen else next((b for b in BATCHES if memory(b) <= 1), BATCHES[-1])
    across_hosts = len({c.info.host for c in evidence.gpu_states}) > 1 and gpus > len(evidence.gpu_states) // 2
    across_hosts = gpus > 1 and (across_hosts or gpu.unified_memory)
    link = (
        evidence.link_gbps * 1e9 / 8
        if evidence.link_gbps
        else (gpu.network_gbs if across_hosts else gpu.link_gbs) * 1e9
    )
    return Usage(
        gpu=gpu,
        model=model,
        gpus=gpus,
        replicas=replicas,
        tokens_per_s=output_rate,
        batch=batch,
        batch_assumed=not seen,
        memory=memory(batch),
        compute=compute_step_s(gpu, model, gpus, output_rate + prompt_rate) / _clock_share(evidence, gpu),
        link=link_bytes(model, gpus) * (output_rate + prompt_rate) / link,
        link_latency=all_reduces(model) * gpu.network_latency_us * 1e-6 * output_rate / batch if across_hosts else 0,
        link_bytes_per_s=link,
    )


def _clock_share(evidence: Evidence, gpu: Profile) -> float:
    """A cap or a lock lowers the compute ceiling with the clock, and leaves that of memory."""
    clock = min(filter(None, (state.working_clock_mhz for state in evidence.gpu_states if state.busy)), default=None)
    return min(1, clock / gpu.max_clock_mhz) if clock else 1


def _token_rates(evidence: Evidence) -> tuple[float | None, float]:
    """Output and prompt tokens a second."""
    result, engine = evidence.benchmark, evidence.engine
    if evidence.tokens_per_s:
        return evidence.tokens_per_s, 0
    if result and result.output_tokens_per_s:
        sent = result.prompt_tokens or 0
        computed = min(sent, sum(request.prompt_tokens for request in evidence.requests) or sent)
        return result.output_tokens_per_s, computed / result.duration_s if result.duration_s else 0
    if engine and not evidence.probed:
        return engine.busy_rate("output_tokens"), engine.busy_rate("prompt_tokens") or 0
    return None, 0


def _layout(evidence: Evidence) -> tuple[int, int]:
    """The GPUs of one replica, and the replicas that don't share GPUs."""
    count = sum(not gpu.is_idle for gpu in evidence.gpu_states) or len(evidence.gpu_states)
    if evidence.profile and ":" in evidence.profile:
        count = find_gpus(evidence.profile)[1]
    count = max(count, 2 if evidence.link_gbps else 1)
    launch = evidence.launch
    replicas = max(1, int(launch.data_parallel), evidence.engine.replicas if evidence.engine else 1)
    gpus = max(1, int(launch.tensor_parallel or (1 if launch.flags else count // replicas)))
    return gpus, min(replicas, max(1, count // gpus)) if evidence.gpu_states else replicas


def _batch(evidence: Evidence) -> float | None:
    """The requests that decode together, in all replicas."""
    result, engine = evidence.benchmark, evidence.engine
    if evidence.tokens_per_s and evidence.in_flight:
        return evidence.in_flight
    if result and result.output_tokens_per_s and result.tpot_mean_s and not evidence.tokens_per_s:
        return result.output_tokens_per_s * result.tpot_mean_s  # Little's law
    return (engine.busy_mean("running") if engine else None) or evidence.in_flight


def _context(evidence: Evidence) -> float:
    result = evidence.benchmark
    if result and result.requests_ok:
        return ((result.prompt_tokens or 0) + (result.output_tokens or 0) / 2) / result.requests_ok
    return 0
