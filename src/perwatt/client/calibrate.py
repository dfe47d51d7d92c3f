"""How many words make a prompt of so many tokens, as this server counts them, chat template included."""

import secrets
from collections.abc import Callable

import msgspec

from perwatt.client.compose import Messages
from perwatt.client.counting import TIMEOUT_S, text_counter, tokenize
from perwatt.client.filler import WORDS
from perwatt.client.once import negotiate
from perwatt.client.server import Dialect, Scale, Server
from perwatt.engines.known import spec_of
from perwatt.net.http import ask
from perwatt.records.load import RequestClass
from perwatt.workload.natural import prose

FEW_WORDS = 4
PROSE_WORDS = 500
UNCUT_WORDS = 100  # Any context holds this many.
_TEMPLATE_FIELDS = ("tools", "chat_template", "chat_template_kwargs", "documents")


def calibrate(server: Server, request_class: RequestClass, timeout_s: float) -> tuple[Dialect, Scale]:
    """Generates text only if it must, since that adds to the server's counters. The run reports any failure."""
    fields = {name: value for name, value in request_class.fields.items() if name in _TEMPLATE_FIELDS}
    natural = request_class.text == "natural"
    key = request_class.api + msgspec.json.encode([fields, natural]).decode()
    spec = spec_of(server.kind)

    def by_endpoint(messages: Messages) -> int | None:
        text = messages[0]["content"]
        if not spec.template_path:
            return tokenize(
                server, {"messages": messages} | fields if request_class.api == "chat" else {"prompt": text}
            )
        if request_class.api == "chat":
            templated = ask(server.address, spec.template_path, {"messages": messages} | fields, timeout_s=TIMEOUT_S)
            text = templated.get("prompt")
        return text and tokenize(server, {spec.tokenize_field: text, "add_special": True})

    def by_usage(messages: Messages) -> int | None:
        usage = negotiate(server, request_class, messages, 1, timeout_s).usage
        return usage.prompt_tokens if usage else None

    def by_tokenizer() -> Scale | None:
        count = text_counter(server)
        return count and _fit(lambda messages: count(messages[0]["content"]), server, natural)

    if key not in server.scales:
        scale = _fit(by_endpoint, server, natural)
        if scale and not server.kind and request_class.api not in server.dialects:
            by_usage(_message(WORDS[:FEW_WORDS]))  # to learn which fields it takes
        if scale := scale or _fit(by_usage, server, natural) or by_tokenizer():
            server.scales[key] = scale
    return server.dialects.get(request_class.api, Dialect()), server.scales.get(key, Scale(known=False))


def _fit(count: Callable[[Messages], int | None], server: Server, natural: bool) -> Scale | None:
    """Two prompts that differ by each word once give the mean cost of a word, and what is added around them."""
    shuffled = secrets.SystemRandom().sample(WORDS, len(WORDS))
    text = (prose(secrets.token_hex(), PROSE_WORDS) if natural else shuffled)[: (server.context_tokens or 1 << 30) // 4]
    start = [WORDS[0], *shuffled[1 - FEW_WORDS :]]  # with no space before it, a longer word may cost two tokens
    if not (short := count(_message(start))):
        return None
    for more in (text, text[:UNCUT_WORDS]):
        if not (long := count(_message(start + more))):
            return None
        # No word costs less than a token. A server that says so has cut the prompt, as Ollama does.
        if (per_word := (long - short) / max(len(more), 1)) > 0.98:
            break
    if not 0.5 < per_word < 16:
        return None
    return Scale(template_tokens=max(round(short - FEW_WORDS * per_word), 0), tokens_per_word=per_word)


def _message(words: list[str]) -> Messages:
    return [{"role": "user", "content": " ".join(words)}]
