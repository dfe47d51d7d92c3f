"""The server cut prompts short without an error, as Ollama does past its context length."""

from collections.abc import Iterator

from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.finding import Finding, Outcome


def prompts_cut(evidence: Evidence) -> Iterator[Outcome]:
    requests = [request for request in evidence.run.requests if request.status == "ok"] if evidence.run else []
    if cut := [request for request in requests if request.uncut_prompt_tokens]:
        sent, read = max(r.uncut_prompt_tokens or 0 for r in cut), max(r.prompt_tokens or 0 for r in cut)
        text = (
            f"The server cut {len(cut):,} of {len(requests):,} prompts: they had up to about {sent:,} tokens, and it "
        )
        text += f"read at most {read:,} of each. So the figures are of less work than was asked for."
    elif limit := evidence.signs.get("cut-prompt"):
        text = f"The log says that prompts were cut to {int(limit):,} tokens. The clients got no error."
    else:
        return
    advice = (
        "Raise the server's context length. In Ollama that is `OLLAMA_CONTEXT_LENGTH`, or `num_ctx` in a Modelfile."
    )
    yield Finding(code="prompts-cut", severity="problem", evidence=text, advice=advice)


RULES = [Rule(prompts_cut, ("prompts-cut",), "machine")]
