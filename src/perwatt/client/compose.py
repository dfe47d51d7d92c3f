"""From a request's lengths or prompt to the bytes that are sent."""

import secrets
from typing import Any

import msgspec
from msgspec import Struct, field

from perwatt.client.filler import words
from perwatt.client.server import Dialect, Scale, Server
from perwatt.records.load import Load, RequestClass
from perwatt.workload.natural import follow_up, prose, task
from perwatt.workload.prompts import text_of
from perwatt.workload.request import Request

Messages = list[dict[str, Any]]

PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
TENANT_HEADER = "X-Tenant"
TAG_WORDS = 4
TURN_TEMPLATE_TOKENS = 10  # about what a chat template adds around a reply and the next message


def head_for(server: Server, request_class: RequestClass) -> bytes:
    """The HTTP request line and headers, except Content-Length."""
    address = server.address
    ours = {"Content-Type": "application/json", "Accept": "text/event-stream", "Accept-Encoding": "identity"}
    headers = (
        address.headers
        | ours
        | ({TENANT_HEADER: request_class.tenant} if request_class.tenant else {})
        | request_class.headers
    )
    lines = {name.lower(): f"{name}: {value}\r\n" for name, value in headers.items()}
    return f"POST {address.target(PATHS[request_class.api])} HTTP/1.1\r\n{''.join(lines.values())}".encode()


def body_for(model: str, api: str, dialect: Dialect, messages: Messages, tokens: int, *, hold: bool) -> dict[str, Any]:
    """With `hold`, the reply goes on to `tokens` even where the model would stop."""
    body: dict[str, Any] = {"model": model, "stream": True, dialect.limit_field: tokens}
    if api == "chat":
        body["messages"] = messages
    else:
        body["prompt"] = " ".join(text_of(message) for message in messages)
    if dialect.usage:
        running = {"continuous_usage_stats": True} if dialect.running_usage else {}
        body["stream_options"] = {"include_usage": True} | running
    if hold and dialect.ignore_eos:
        body["ignore_eos"] = True
    return body


def packed(head: bytes, body: dict[str, Any], fields: dict[str, Any]) -> bytes:
    """An extra field that is None removes that field from the body."""
    data = msgspec.json.encode({name: value for name, value in (body | fields).items() if value is not None})
    return b"%bContent-Length: %d\r\n\r\n%b" % (head, len(data), data)


class Plan(Struct, frozen=True, kw_only=True):
    """All that a process needs to send a run's requests."""

    server: Server
    load: Load
    dialects: dict[str, Dialect]  # by class
    scales: dict[str, Scale]
    origin: float
    # This does not depend on the seed: a prefix cache would answer a run that repeats an earlier one's text.
    salt: str = field(default_factory=secrets.token_hex)


class Composer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._heads = {name: head_for(plan.server, request_class) for name, request_class in plan.load.classes.items()}
        self._histories: dict[int, Messages] = {}

    def compose(self, request: Request) -> bytes:
        plan, name, prompt = self._plan, request.class_name, request.prompt
        request_class = plan.load.classes[name]
        messages = self._later_turn(request) if request.turn else self._first_turn(request)
        if request.turn + 1 < request.turns:
            self._histories[request.conversation] = messages
        hold = not (prompt and prompt.stops_itself) or bool(request_class.output_tokens or request_class.trace)
        hold = hold and request_class.text != "natural"
        body = body_for(
            plan.server.model, request_class.api, plan.dialects[name], messages, request.output_tokens, hold=hold
        )
        if not request_class.stream:
            body |= {"stream": False, "stream_options": None}
        return packed(self._heads[name], body, prompt.fields | request_class.fields if prompt else request_class.fields)

    def replied(self, request: Request, texts: list[str]) -> None:
        """The next turn carries the server's own reply, as a real chat's does, so that its cache can serve it."""
        if history := self._histories.get(request.conversation):
            history.append({"role": "assistant", "content": whole_text(texts) or "..."})

    def _first_turn(self, request: Request) -> Messages:
        salt, scale = self._plan.salt, self._plan.scales[request.class_name]
        if request.prompt:
            # One tag for a whole pass through the file: prompts that share their start go on sharing it.
            tag = " ".join(words(f"{salt}/{request.class_name}/{request.lap}", TAG_WORDS)) + "\n"
            first, *rest = request.prompt.messages
            content = first.get("content")
            tagged = [{"type": "text", "text": tag}, *content] if isinstance(content, list) else tag + text_of(first)
            return [first | {"content": tagged}, *rest]
        text: list[str] = []
        ending = self._task(request)
        tokens = -scale.template_tokens
        own = request.prompt_tokens - sum(size for _, size in request.blocks)
        for block, size in (*request.blocks, (f"own/{request.conversation}", own)):
            tokens += size
            text += self._words(request, block, max(round(tokens / scale.tokens_per_word) - len(text), 0))
        # A task takes the place of the request's own last words, and never of shared ones.
        text[len(text) - min(len(ending), max(0, int(own / scale.tokens_per_word) - TAG_WORDS), len(text)) :] = ending
        return [{"role": "user", "content": " ".join(text or words(f"{salt}/own/{request.conversation}", 1))}]

    def _is_natural(self, request: Request) -> bool:
        return self._plan.load.classes[request.class_name].text == "natural"

    def _words(self, request: Request, block: str, count: int) -> list[str]:
        """Natural text is the same in each run of one seed, but for a tag that keeps it out of the prefix cache."""
        salted = f"{self._plan.salt}/{block}"
        if not self._is_natural(request):
            return words(salted, count)
        return [*words(salted, min(count, TAG_WORDS)), *prose(block, max(0, count - TAG_WORDS))]

    def _task(self, request: Request) -> list[str]:
        """The words that end a natural prompt."""
        if not self._is_natural(request):
            return []
        name = f"{self._plan.load.seed}/{request.conversation}/{request.turn}"
        asked = follow_up(name) if request.turn else task(name)
        return f"\n\n{asked} Use at least {request.output_tokens} words.".split(" ")

    def _later_turn(self, request: Request) -> Messages:
        if request.prompt:
            text = request.prompt.follow_ups[request.turn - 1]
        else:
            scale, (block, size) = self._plan.scales[request.class_name], request.blocks[-1]
            count = round((size - min(scale.template_tokens, TURN_TEMPLATE_TOKENS)) / scale.tokens_per_word)
            ending = self._task(request)
            text = " ".join([*self._words(request, block, max(count - len(ending), 0 if ending else 1)), *ending])
        return [*self._histories.pop(request.conversation), {"role": "user", "content": text}]


def whole_text(texts: list[str]) -> str:
    """Two chunks may each hold half of a surrogate pair."""
    return "".join(texts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
