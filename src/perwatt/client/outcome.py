"""From a reply to its record, with the best token count that there is."""

from collections import Counter, defaultdict

import numpy as np
from msgspec import Struct

from perwatt.analysis.garbled import HEAD, garbage_in
from perwatt.client.compose import whole_text
from perwatt.client.counting import text_counter
from perwatt.client.reply import Reply, Usage
from perwatt.client.server import Scale, Server
from perwatt.records.run import RequestRecord, TokenSource
from perwatt.workload.request import Request

MAX_TOKENIZED = 1000  # replies of one run; the rest are scaled by them
CUT_SLACK_TOKENS = 16
GAP_DECIMALS = 4  # Gaps are counted by the tenth of a millisecond, so a run's record does not grow with its tokens.


class Outcome(Struct, kw_only=True, omit_defaults=True, gc=False):
    conversation: int
    record: RequestRecord
    chunks: int
    gaps_s: list[float] = []
    first_share: float = 0.0  # of the text, in the first chunk
    hidden_tokens: int = 0  # of reasoning that was not streamed, which `output_tokens` includes
    text: str = ""  # only where the server gave no count


def outcome_of(request: Request, reply: Reply, scale: Scale, sent_s: float, now_s: float) -> Outcome:
    usage = reply.usage or Usage()
    prompt_tokens = usage.prompt_tokens or None
    if not prompt_tokens and scale.known and not (request.prompt and reply.ended):
        prompt_tokens = request.prompt_tokens + (scale.template_tokens if request.prompt else 0)
    shared = sum(size for _, size in request.blocks[: -1 if request.turns > 1 else None])
    record = RequestRecord(
        class_name=request.class_name,
        status="ok" if reply.ended else "unfinished",
        scheduled_s=request.scheduled_s,
        sent_s=sent_s,
        first_token_s=reply.first_s,
        last_token_s=reply.last_s,
        ended_s=now_s,
        measured=request.measured,
        prompt_tokens=None if reply.failure and not reply.count else prompt_tokens,
        uncut_prompt_tokens=request.prompt_tokens if _was_cut(request, usage.prompt_tokens) else None,
        cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
        shared_tokens=(prompt_tokens or 0) if request.prompt else shared + scale.template_tokens,
        output_tokens=reply.count,
        first_chunk_tokens=reply.count_at_first or 1,
        window_tokens=reply.count_at_window_end - reply.count_at_window_start,
        token_source="usage" if reply.has_running_usage or not reply.count else "chunks",
        garbage=garbage_in("".join(reply.texts[:HEAD]), reply.count),
    )
    if reply.failure:
        record.fail(reply.failure)
    outcome = Outcome(conversation=request.conversation, record=record, chunks=len(reply.texts), gaps_s=reply.gaps_s)
    if reply.texts and not reply.has_running_usage:
        outcome.first_share = len(reply.texts[0]) / sum(map(len, reply.texts))
    if reply.count and usage.completion_tokens and usage.completion_tokens > 0:
        outcome.hidden_tokens = reply.hidden_tokens
        recount(outcome, usage.completion_tokens, "usage")
    elif not reply.failure:
        outcome.text = whole_text(reply.texts)
    return outcome


def _was_cut(request: Request, counted: int | None) -> bool:
    """The length of a real prompt is only an estimate, and a later turn's depends on the replies before it."""
    least = (0.4 if request.prompt else 0.9) * request.prompt_tokens - CUT_SLACK_TOKENS
    return not request.turn and 0 < (counted or 0) < least


def recount(outcome: Outcome, tokens: int, source: TokenSource) -> None:
    """Spread a better total over the chunks that were timed."""
    record = outcome.record
    record.window_tokens = record.window_tokens * tokens / record.output_tokens
    if not outcome.chunks:
        record.first_chunk_tokens = record.first_chunk_tokens if record.token_source == "usage" else tokens
    elif outcome.first_share:
        # The first chunk holds its share of the text, but every chunk holds at least one token.
        streamed = tokens - outcome.hidden_tokens
        in_first = max(min(round(outcome.first_share * streamed), streamed - outcome.chunks + 1), 1)
        record.first_chunk_tokens = outcome.hidden_tokens + in_first  # TPOT leaves out what preceded the first chunk.
    record.output_tokens, record.token_source = tokens, source


class Ledger:
    """The records of a run. Those that lack a count are settled afterwards, when that can't disturb any timing."""

    def __init__(self) -> None:
        self.records: list[RequestRecord] = []
        self._gaps: defaultdict[str, Counter[float]] = defaultdict(Counter)
        self._uncounted: list[Outcome] = []
        self._tokens: defaultdict[str, int] = defaultdict(int)  # by class, of the replies that have a count
        self._chunks: defaultdict[str, int] = defaultdict(int)
        self._hidden: defaultdict[str, int] = defaultdict(int)  # the part of `_tokens` that was not streamed

    def add(self, outcome: Outcome) -> None:
        self.records.append(outcome.record)
        if outcome.gaps_s and outcome.record.status != "failed":
            self._gaps[outcome.record.class_name].update(np.round(outcome.gaps_s, GAP_DECIMALS).tolist())
        outcome.gaps_s = []
        if outcome.record.token_source == "usage":
            self._learn(outcome)
        elif outcome.record.status != "failed":
            if len(self._uncounted) >= MAX_TOKENIZED:
                outcome.text = ""
            self._uncounted.append(outcome)

    @property
    def chunk_gaps(self) -> dict[str, list[tuple[float, int]]]:
        return {name: sorted(counts.items()) for name, counts in self._gaps.items()}

    @property
    def tokens_per_chunk(self) -> float:
        return sum(self._tokens.values()) / chunks if (chunks := sum(self._chunks.values())) else 1.0

    def settle(self, server: Server | None) -> None:
        """Count by tokenizer where a server is given, and scale the rest by their class's tokens a chunk."""
        pending = [o for o in self._uncounted if o.record.status == "ok" or not self._chunks[o.record.class_name]]
        count = text_counter(server) if server and pending else None
        for outcome in [outcome for outcome in pending if outcome.text.strip()] if count else ():
            if not (tokens := count and count(outcome.text)):
                break
            recount(outcome, tokens, "tokenizer")
            self._learn(outcome)
        for outcome in self._uncounted:
            record = outcome.record
            if record.token_source == "chunks" and (chunks := self._chunks[record.class_name]):
                tokens = max(round(outcome.chunks * self._tokens[record.class_name] / chunks), 1)
                outcome.hidden_tokens = outcome.chunks * self._hidden[record.class_name] // chunks
                recount(outcome, tokens, "tokenizer" if count else "chunks")

    def _learn(self, outcome: Outcome) -> None:
        if outcome.record.status != "failed" and outcome.chunks:
            self._tokens[outcome.record.class_name] += outcome.record.output_tokens
            self._chunks[outcome.record.class_name] += outcome.chunks
            self._hidden[outcome.record.class_name] += outcome.hidden_tokens
