"""Ollama has no metrics, so its settings are all that there is to judge."""

from collections.abc import Iterator

from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.finding import Finding, Outcome


def ollama_settings(evidence: Evidence) -> Iterator[Outcome]:
    launch = evidence.launch
    if not launch.is_ollama:
        return
    parallel, context = (launch.variables.get(f"OLLAMA_{name}", "") for name in ("NUM_PARALLEL", "CONTEXT_LENGTH"))
    said, advice = ["Ollama reports no queue, so waiting requests can't be seen."], []
    if parallel in ("", "0", "1"):
        unless = "" if parallel else ", unless `OLLAMA_NUM_PARALLEL` is set"
        said.append(f"It runs one request at a time for each model{unless}.")
        advice.append("For several users at once, set `OLLAMA_NUM_PARALLEL=4`: each slot takes a context's memory.")
    else:
        said.append(f"It runs {parallel} requests at a time for each model.")
    known = context.isdecimal() and int(context) > 0
    said.append(
        f"It cuts a prompt that is longer than {f'{int(context):,} tokens' if known else 'its context'}, with no error."
    )
    advice.append("`OLLAMA_CONTEXT_LENGTH` sets the context.")
    advice.append("An idle model is unloaded after `OLLAMA_KEEP_ALIVE`, which saves power and delays the next request.")
    yield Finding(code="ollama-settings", severity="note", evidence=" ".join(said), advice=" ".join(advice))


RULES = [Rule(ollama_settings, ("ollama-settings",), "machine")]
