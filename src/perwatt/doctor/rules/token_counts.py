"""A run's token counts are estimates, or differ from the server's own counter."""

from perwatt.analysis.engine_state import counter_growth
from perwatt.doctor.rule import run_rule
from perwatt.records.finding import Finding
from perwatt.records.run import Run
from perwatt.records.summary import Summary

TOKEN_TOLERANCE = 0.02
CUT_OFF_TOKENS = 16  # A server may generate this many more tokens after we close a stream.


def tokens_estimated(run: Run, summary: Summary) -> Finding | None:
    if summary.token_source == "usage":
        return None
    by_chunks = summary.token_source == "chunks"
    why = "The server sent no usage" if summary.requests.ok else "No reply got as far as its usage"
    return Finding(
        code="tokens-estimated",
        severity="problem" if by_chunks else "note",
        evidence=f"{why}, so "
        + (
            "each chunk was counted as one token. With speculation or batched streaming that is several times too few."
            if by_chunks
            else "the replies' text was tokenized again, which misses special tokens and may be a few percent off."
        ),
        advice="Name the model's tokenizer with --tokenizer."
        if by_chunks
        else "For exact counts, use a server that honours stream_options.include_usage.",
    )


def tokens_disagree(run: Run, summary: Summary) -> Finding | None:
    """Both counts include warm-up. llama.cpp counts a reply only when it ends, so it may omit one that we cut off."""
    theirs = counter_growth(run, "output_tokens")
    if theirs is None or run.simulated or run.cut_short or not run.requests:
        return None
    if any(engine.samples[-1].t_s < max(request.ended_s for request in run.requests) for engine in run.engines):
        return None
    finished = sum(request.output_tokens for request in run.requests if request.status == "ok")
    ours = sum(request.output_tokens for request in run.requests)
    slack = CUT_OFF_TOKENS * sum(request.status != "ok" for request in run.requests)
    if finished * (1 - TOKEN_TOLERANCE) <= theirs <= ours * (1 + TOKEN_TOLERANCE) + slack:
        return None
    return Finding(
        code="tokens-disagree",
        severity="problem" if theirs > ours else "note",
        evidence=f"The client counted {ours:,} output tokens with warm-up, and the server's /metrics {theirs:,.0f}.",
        advice="Other traffic shares the server and its energy, or the client's count is too low."
        if theirs > ours
        else "Behind a load balancer, /metrics shows only one replica. Else the counter lags, or the usage is wrong.",
        confidence="likely",
    )


RULES = [run_rule(tokens_estimated, "tokens-estimated"), run_rule(tokens_disagree, "tokens-disagree")]
