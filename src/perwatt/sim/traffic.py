"""The client's side: requests as the engines get them, and the record of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from perwatt.engines.known import ENGINES
from perwatt.pace.options import Options
from perwatt.pace.rule import REQUEST_FIELD
from perwatt.records.errors import InputError
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import RequestRecord
from perwatt.router.policies import Ticket
from perwatt.sim.acceptance import assumed_for, draw_chance
from perwatt.sim.engine import Engine
from perwatt.sim.sequence import BLOCK_TOKENS, Sequence, segments_of
from perwatt.sim.startup import ClusterConfig
from perwatt.workload.request import Request

# Most chat templates open with a system header, as in the H200's runs. It is no part of the workload's cache hits.
TEMPLATE_TOKENS = BLOCK_TOKENS


@dataclass(eq=False, slots=True)
class Call:
    """A request from its send to its end."""

    request: Request
    sequence: Sequence
    record: RequestRecord
    engine: Engine | None = None
    ticket: "Ticket[Call] | None" = None
    tokens_before: float = 0  # the window

    def tokens_at(self, now_s: float) -> float:
        """What has reached the client. A busy API server holds some of what the engine has made."""
        first_s = self.record.first_token_s
        if self.engine is None or first_s is None or first_s > now_s:
            return 0
        made = self.engine.scheduler.produced(self.sequence)
        through_s = self.record.last_token_s or now_s + self.engine.frontend.delay_s(now_s)
        return 1 + (made - 1) * (now_s - first_s) / (through_s - first_s) if through_s > now_s else made


class Sender:
    def __init__(self, load: Load, config: ClusterConfig) -> None:
        self._load, self._config = load, config
        self._sent, self._draws = 0, Random(load.seed)
        self._page_tokens = config.scheduler.cache.page_tokens
        self._acceptances = {name: _acceptance(each, name, config) for name, each in load.classes.items()}
        self._classes = {
            name: (
                _priority(request_class, name) * (-1 if config.high_priority_first else 1),
                TEMPLATE_TOKENS if request_class.api == "chat" and self._page_tokens <= TEMPLATE_TOKENS else 0,
                self._period_s(request_class, request_class.fields, config.pace_s or 0.0),
                name,
            )
            for name, request_class in load.classes.items()
        }

    def call(self, request: Request) -> Call:
        self._sent += 1
        sequence = Sequence(
            self._sent, request.prompt_tokens, request.output_tokens, *self._classes[request.class_name]
        )
        if acceptance := self._acceptances[request.class_name]:
            sequence.acceptance = draw_chance(self._draws, acceptance)
        if request.prompt and request.prompt.fields:
            sequence.period_s = self.period_under(request, self._config.pace_s or 0.0)
        record = RequestRecord(
            class_name=request.class_name,
            status="unfinished",
            scheduled_s=request.scheduled_s,
            sent_s=request.scheduled_s,
            ended_s=request.scheduled_s,
            measured=request.measured,
            prompt_tokens=request.prompt_tokens,
        )
        if request.blocks:
            reply = (request.reply_block,) if request.turn + 1 < request.turns else ()
            sequence.segments = segments_of(request.blocks + reply, self._page_tokens)
            record.shared_tokens = sum(tokens for _, tokens in request.blocks)
        return Call(request, sequence, record)

    def period_under(self, request: Request, server_period_s: float) -> float:
        """The pace that a request gets while a control file gives the server this one."""
        request_class = self._load.classes[request.class_name]
        fields = request.prompt.fields | request_class.fields if request.prompt else request_class.fields
        if not fields and request_class.stream:
            return server_period_s
        return self._period_s(request_class, fields, server_period_s)

    def _period_s(self, request_class: RequestClass, fields: Mapping[str, Any], server_period_s: float) -> float:
        passed_on = [fields.get(spec.pacing.request_field) for spec in ENGINES.values() if spec.pacing]
        asked_ms = next((each.get(REQUEST_FIELD) for each in passed_on if isinstance(each, dict)), None)
        return Options(unstreamed=self._config.paces_unstreamed).period_for(
            server_period_s, asked_ms, read_as_streamed=request_class.stream and not fields.get("tools")
        )


def wants_top_p(fields: Mapping[str, Any]) -> bool:
    """One such request makes vLLM sort the logits of the whole batch."""
    asked = fields.get("top_p") not in (None, 1) or fields.get("top_k") not in (None, 0, -1)
    return asked and fields.get("temperature") != 0


def _priority(request_class: RequestClass, name: str) -> int:
    headers = {header.lower(): value for header, value in request_class.headers.items()}
    value = headers.get("x-vllm-priority", request_class.fields.get("priority", 0))
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f'workload.{name}: a priority must be a whole number, not "{value}".') from None


def _acceptance(request_class: RequestClass, name: str, config: ClusterConfig) -> float:
    if (request_class.acceptance or 0) > 1:
        raise InputError(f"workload.{name}.acceptance is {request_class.acceptance:.0%}. It can be at most 100%.")
    return assumed_for(request_class, config.method).mean if config.method else 0.0
