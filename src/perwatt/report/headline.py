"""What a reader asks first about a study: what it saves in energy, GPUs and money, and what that costs in latency."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from perwatt.records.finding import Finding
from perwatt.records.summary import ClassSummary
from perwatt.records.tune_result import PerDay, TuneResult
from perwatt.report.tables import goal_value
from perwatt.wording.comparison import NOTABLE_CHANGE
from perwatt.wording.phrases import change, gain_change, number, seconds, size_of
from perwatt.wording.table import Tone

NEARLY_A_DAY_S = 22 * 3600
HARDLY_SLOWER = 1.1  # the default tolerance
LEADING_NOTE = "mostly-idle"  # It comes before the verdict's reason, since it changes what any saving is worth.


class Headline(Struct, frozen=True):
    topic: str
    answer: str  # a few words
    detail: str = ""  # whole sentences
    tone: Tone = ""


def headlines(result: TuneResult) -> list[Headline]:
    """Unless the verdict is `improved`, they describe the baseline."""
    parts = (_goal, _energy, _gpus, _money, _replies, _capacity, _problems)
    return [headline for part in parts for headline in part(result)] if result.baseline.summary else []


def standing_findings(result: TuneResult) -> list[Finding]:
    """A problem of the baseline's that the recipe's runs don't show is only a note."""
    return [replace(finding, severity="note") if finding.resolved else finding for finding in result.findings]


def _improved(result: TuneResult) -> bool:
    return result.verdict == "improved"


def _goal(result: TuneResult) -> Iterator[Headline]:
    if result.goal != "energy" and result.gain and _improved(result):
        old, new = (goal_value(trial.summary, result.goal) for trial in (result.baseline, result.best))
        name = f"{old.name[0].upper()}{old.name[1:]}"
        tone: Tone = "good" if result.gain.estimate > 0 else "bad"
        yield Headline("Goal", gain_change(result.gain, result.goal), f"{name}: {old.text} -> {new.text}.", tone)


def _energy(result: TuneResult) -> Iterator[Headline]:
    if day := result.per_day:
        timeline = result.timeline
        covers_a_day = timeline and timeline.step_s * len(timeline.levels) >= NEARLY_A_DAY_S
        scope = f"GPUs only{'' if covers_a_day else ', if this load lasts all day'}"
        if not _improved(result):
            yield Headline("Energy", f"{number(day.baseline_kwh)} kWh a day", f"{scope}.")
            return
        detail = f"{number(day.baseline_kwh)} -> {number(day.best_kwh)} kWh ({scope})."
        yield _saving("Energy", day.baseline_kwh, day.best_kwh, "kWh a day", detail)
        return
    old, new = (goal_value(trial.summary, "energy") for trial in (result.baseline, result.best))
    if old.value and new.value and _improved(result):
        size = gain_change(result.gain, "energy") if result.gain and result.goal == "energy" else None
        detail = f"{old.text} -> {new.text} per output token (GPUs only)."
        yield Headline("Energy", size or change(old.value, new.value), detail, _tone(old.value, new.value))


def _saving(topic: str, before: float, after: float, unit: str, detail: str) -> Headline:
    if before == after:
        return Headline(topic, "the same", detail)
    answer = f"{number(abs(before - after))} {unit} {'less' if after < before else 'more'}"
    return Headline(topic, answer, detail, _tone(before, after))


def _tone(before: float, after: float) -> Tone:
    return "" if abs(after - before) <= NOTABLE_CHANGE * before else "good" if after < before else "bad"


def _gpus(result: TuneResult) -> Iterator[Headline]:
    count = len(result.baseline.summary.gpus) if result.baseline.summary else 0
    if freed := result.freed_gpus:
        names = ", ".join(gpu.uuid if gpu.index is None else f"GPU {gpu.index}" for gpu in freed)
        rented = result.per_day and result.per_day.baseline_rent
        detail = f"The energy still counts the idle draw of {names}{', but the rent leaves it out' if rented else ''}."
        yield Headline("GPUs", f"{len(freed)} of {max(count, len(freed))} set free", detail, "good")
    elif count and _improved(result):
        yield Headline("GPUs", f"{count}, as before")


def _money(result: TuneResult) -> Iterator[Headline]:
    day, improved = result.per_day, _improved(result)
    if day is None or day.baseline_cost is None or day.best_cost is None:
        return
    costs = (
        f"{name} {number(before)}{f' -> {number(after)}' if improved and after != before else ''}"
        for name, before, after in _costs(day)
        if before
    )
    detail = f"In the currency of your prices: {'; '.join(costs)}."
    if improved:
        yield _saving("Money", day.baseline_cost, day.best_cost, "a day", detail)
    else:
        yield Headline("Money", f"{number(day.baseline_cost)} a day", detail)


def _costs(day: PerDay) -> list[tuple[str, float, float]]:
    before, after = day.baseline_cost or 0.0, day.best_cost or 0.0
    if day.baseline_rent is None or day.best_rent is None:  # An earlier release stored only the sum.
        return [("electricity and GPU rent", before, after)]
    return [
        ("electricity", before - day.baseline_rent, after - day.best_rent),
        ("GPU rent", day.baseline_rent, day.best_rent),
    ]


def _replies(result: TuneResult) -> Iterator[Headline]:
    """Of the class and the level of load that fare worst."""
    cases = list(_reply_cases(result)) if _improved(result) else []
    if not cases:
        return
    ratio, where, old, new = max(cases, key=lambda case: case[0])
    tone = _tone(1, ratio)
    answer = f"{size_of(ratio)} {'slower' if ratio > 1 else 'faster'}" if tone else "no slower"
    if tone and where:
        answer = f"{'at most' if ratio > 1 else 'at least'} {answer}"
    detail = (
        f"{f'At worst ({where}), a' if where else 'A'} whole reply takes {seconds(old.e2e_s.p95)} -> "
        f"{seconds(new.e2e_s.p95)}, and its first token {seconds(old.ttft_s.p95)} -> {seconds(new.ttft_s.p95)} (p95)."
    )
    tone = "" if 1 < ratio <= HARDLY_SLOWER else tone
    # A reply can end sooner and still start later, as under the idle switch, and at another level of load.
    _, where_latest, old, new = max(cases, key=lambda case: _ttft_ratio(*case[2:]))
    if _ttft_ratio(old, new) > max(ratio, HARDLY_SLOWER):
        answer, tone = f"{answer}, but they start later", "" if tone == "good" else tone
        if where_latest != where:
            waits = f"{seconds(old.ttft_s.p95)} -> {seconds(new.ttft_s.p95)}"
            detail += f" At its worst ({where_latest}), the first token takes {waits}."
    yield Headline("Replies", answer, detail, tone)


def _ttft_ratio(old: ClassSummary, new: ClassSummary) -> float:
    return new.ttft_s.p95 / old.ttft_s.p95 if old.ttft_s.p95 and new.ttft_s.p95 else 1.0


def _reply_cases(result: TuneResult) -> Iterator[tuple[float, str, ClassSummary, ClassSummary]]:
    sides = [(f"level {level.name}", level.baseline, level.best) for level in result.levels]
    if not sides and result.baseline.summary and result.best.summary:
        sides = [("", result.baseline.summary, result.best.summary)]
    for level, before, after in sides:
        for name, old in before.classes.items():
            if (new := after.classes.get(name)) and old.e2e_s.p95 and new.e2e_s.p95:
                where = ", ".join(filter(None, [name if len(before.classes) > 1 else "", level]))
                yield new.e2e_s.p95 / old.e2e_s.p95, where, old, new


def _capacity(result: TuneResult) -> Iterator[Headline]:
    if room := result.capacity:
        before = f"Before, {number(room.baseline_per_s)}; both are rough. " if _improved(result) else "That is rough. "
        peak = f"The peak is {number(room.peak_per_s)}." if room.peak_per_s else ""
        yield Headline("Capacity", f"{number(room.best_per_s)} requests/s", f"{before}{peak}".strip())


def _problems(result: TuneResult) -> Iterator[Headline]:
    problems = list(dict.fromkeys(each.code for each in standing_findings(result) if each.severity == "problem"))
    warnings = list(dict.fromkeys(note.code for note in result.note_details if note.importance == "warning"))
    warned = f"Read the warning{'s' if warnings[1:] else ''}: {', '.join(warnings)}." if warnings else ""
    if problems:
        yield Headline("Problems", ", ".join(problems), warned, "bad")
    elif _improved(result):
        yield Headline("Problems", "none found", warned)
