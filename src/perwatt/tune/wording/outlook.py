"""What a study will take, said before it begins."""

from msgspec import Struct

from perwatt.records.units import format_seconds


class Outlook(Struct, frozen=True, kw_only=True):
    simulated: bool
    budget_s: float
    spent_s: float
    runs: int  # from before a resume
    run_s: float
    start_s: float  # 0 where no knob needs a restart
    settings: int
    whole_s: float | None  # for all the settings and a proof, where that fits the budget
    least_s: float | None  # for the baseline, one trial and a proof, where not even that fits


def outlook_lines(outlook: Outlook) -> list[str]:
    budget = f"{format_seconds(outlook.budget_s)}{' of simulated time' if outlook.simulated else ''}"
    times, count = f"A run takes about {format_seconds(outlook.run_s)}", outlook.settings
    if outlook.start_s:
        times += f", and a restart {'about' if outlook.runs else 'perhaps'} {format_seconds(outlook.start_s)}"
    if outlook.runs:
        plan = f"Resuming after run {outlook.runs}: {format_seconds(outlook.spent_s)} of {budget} is spent."
    elif outlook.whole_s is not None:
        others = "the one other setting" if count == 1 else f"all {count} other settings"
        whole = f"about {format_seconds(outlook.whole_s)} of the budget of {budget}"
        plan = f"The baseline, {others} and a confirmation should take {whole}."
    elif outlook.least_s is not None:
        least = f"about {format_seconds(outlook.least_s)}: give a larger --budget"
        plan = f"{budget} looks too little: the baseline, one trial and a proof take {least}."
    else:
        tries = f"as many of the {count:,} settings as fit, the most promising first"
        plan = f"It tries {tries if count > 1 else 'the one setting'}, and confirms the leader, all within {budget}."
    return [f"{times}.", plan] if count or outlook.runs else [f"{times}."]
