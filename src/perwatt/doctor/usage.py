"""How much of each ceiling a token rate uses: memory bandwidth, compute, and the link between cards."""

from msgspec import Struct

from perwatt.doctor.evidence import Evidence
from perwatt.doctor.commands import CEILINGS
from perwatt.hardware.gpus import Profile, find_cards, profile_of
from perwatt.hardware.ceilings import all_reduces, compute_step_s, link_bytes, memory_step_s
from perwatt.hardware.models import known_model
from perwatt.hardware.shape import ModelShape
from perwatt.records.errors import InputError
from perwatt.records.finding import Undecided

BATCHES = [2**power for power in range(13)]


class Usage(Struct, frozen=True, kw_only=True):
    """Each share is of one card's time, or of its link."""

    card: Profile
    model: ModelShape
    cards: int  # in tensor parallel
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


def card_of(evidence: Evidence) -> Profile | None:
    if evidence.card:
        return find_cards(evidence.card)[0]
    cards = sorted(evidence.cards, key=lambda card: card.is_idle)
    return next(
        filter(None, (profile_of("NVIDIA GB10" if card.seems_gb10 else card.card.name) for card in cards)), None
    )


def usage_of(evidence: Evidence) -> Usage | Undecided:
    model, card, (output_rate, prompt_rate) = model_of(evidence), card_of(evidence), _token_rates(evidence)
    if not (model and card and output_rate):
        needs = {"the model": model, "a token rate": output_rate, "the kind of card": card}
        *first, last = (name for name, known in needs.items() if not known)
        missing = f"{', '.join(first)} and {last}" if first else last
        return Undecided(
            code="memory-bound",
            missing=f"To set memory, compute and link against their ceilings takes {missing}.",
            command=CEILINGS + ("" if card else " --card PROFILE"),
        )
    cards, replicas = _layout(evidence)
    output_rate, prompt_rate = output_rate / replicas, prompt_rate / replicas
    seen = _batch(evidence)
    context = _context(evidence)

    def memory(batch: float) -> float:
        return output_rate / batch * memory_step_s(card, model, cards, batch, context)

    batch = max(1, seen / replicas) if seen else next((b for b in BATCHES if memory(b) <= 1), BATCHES[-1])
    across_hosts = len({c.card.host for c in evidence.cards}) > 1 and cards > len(evidence.cards) // 2
    across_hosts = cards > 1 and (across_hosts or card.unified_memory)
    link = (
        evidence.link_gbps * 1e9 / 8
        if evidence.link_gbps
        else (card.network_gbs if across_hosts else card.link_gbs) * 1e9
    )
    return Usage(
        card=card,
        model=model,
        cards=cards,
        replicas=replicas,
        tokens_per_s=output_rate,
        batch=batch,
        batch_assumed=not seen,
        memory=memory(batch),
        compute=compute_step_s(card, model, cards, output_rate + prompt_rate) / _clock_share(evidence, card),
        link=link_bytes(model, cards) * (output_rate + prompt_rate) / link,
        link_latency=all_reduces(model) * card.network_latency_us * 1e-6 * output_rate / batch if across_hosts else 0,
        link_bytes_per_s=link,
    )


def _clock_share(evidence: Evidence, card: Profile) -> float:
    """A cap or a lock lowers the compute ceiling with the clock, and leaves that of memory."""
    clock = min(filter(None, (state.working_clock_mhz for state in evidence.cards if state.busy)), default=None)
    return min(1, clock / card.max_clock_mhz) if clock else 1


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
    """The cards of one replica, and the replicas that don't share cards."""
    count = sum(not card.is_idle for card in evidence.cards) or len(evidence.cards)
    if evidence.card and ":" in evidence.card:
        count = find_cards(evidence.card)[1]
    count = max(count, 2 if evidence.link_gbps else 1)
    launch = evidence.launch
    replicas = max(1, int(launch.data_parallel), evidence.engine.replicas if evidence.engine else 1)
    cards = max(1, int(launch.tensor_parallel or (1 if launch.flags else count // replicas)))
    return cards, min(replicas, max(1, count // cards)) if evidence.cards else replicas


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
