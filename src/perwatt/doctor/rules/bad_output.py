"""A notable share of a run's replies were garbage from their first characters."""

from perwatt.analysis.garbled import garbled_replies
from perwatt.doctor.rule import run_rule
from perwatt.records.finding import Finding
from perwatt.records.run import Run
from perwatt.records.summary import Summary


def bad_output(run: Run, summary: Summary) -> Finding | None:
    if not (garbled := garbled_replies(run)).notable:
        return None
    synthetic = not all(request_class.prompts for request_class in run.load.classes.values())
    return Finding(
        code="bad-output",
        severity="problem",
        evidence=str(garbled),
        advice="A broken server is often faster, so these figures say nothing of a sound one. Ask it a question, and "
        "suspect quantization, the KV cache's type and parallelism."
        + (" If it answers well, the random prompts confused it: give --prompts." if synthetic else ""),
    )


RULES = [run_rule(bad_output, "bad-output")]
