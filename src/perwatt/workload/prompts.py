"""Real prompts: one a line in a text file, or JSON Lines, ShareGPT or an OpenAI Batch file."""

import itertools
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from perwatt.inputs import files
from perwatt.inputs.files import plain_name
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.load import MAX_TOKENS
from perwatt.workload.request import Prompt

MAX_MB = files.MAX_DOCUMENT_MB
MAX_ROWS = 2_000_000
CHARACTERS_PER_TOKEN = 4

_TEXT_KEYS = ("prompt", "text", "input", "question", "content", "query", "textinput")
_LIMIT_KEYS = ("maxcompletiontokens", "maxtokens", "maxoutputtokens")
_LENGTH_KEYS = ("outputtokens", "outputlength", "outputlen")
_SYSTEM_KEYS = ("system", "systemprompt", "systemmessage", "systeminstruction", "instructions")
_CONTEXT_KEYS = ("context", "contexts", "passage", "passages", "document")
# Outside a Batch body, only these keys go to the server. A row's other keys are the data set's metadata.
_REQUEST_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
_EMPTY: tuple[Any, ...] = (None, "", "[]", [])
_HANDLED_KEYS = {
    "model",
    "messages",
    "stream",
    "streamoptions",
    "instruction",
    "conversations",
    *_TEXT_KEYS,
    *_LIMIT_KEYS,
    *_SYSTEM_KEYS,
    *_CONTEXT_KEYS,
}
_ASSISTANT_ROLES = (
    "gpt",
    "chatgpt",
    "assistant",
    "model",
    "bot",
    "bing",
    "bard",
    "function_call",
    "observation",
    "tool",
)
_ROLES = {"human": "user", "user": "user", "system": "system"} | dict.fromkeys(_ASSISTANT_ROLES, "assistant")


def estimate_tokens(text: str) -> int:
    return max(1, round(len(text) / CHARACTERS_PER_TOKEN))


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content)


@files.once_per_version
def read_prompts(path: str) -> list[Prompt]:
    suffix = path.lower().rpartition(".")[2]
    with files.opened(path, MAX_MB, MAX_ROWS) as (file, looks_like_json):
        if suffix in ("csv", "tsv"):
            raise InputError(f"{path}: prompts come one a line in a .txt file, or as JSON. For lengths, use --trace.")
        if suffix in ("json", "jsonl", "ndjson") or (suffix != "txt" and looks_like_json):
            counted_in, rows = files.json_values(file, path)
            found = (each for number, row in rows for each in _prompts_in(row, f"{path}, {counted_in} {number}"))
        else:
            found = (_prompt(line.strip(), path) for line in file)
        prompts = list(itertools.islice(filter(None, found), MAX_ROWS + 1))
    if len(prompts) > MAX_ROWS:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} prompts.")
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    return prompts


def _prompts_in(row: Any, where: str) -> Iterator[Prompt | None]:
    page = files.rows_of_page(row) if isinstance(row, dict) else None
    if page is None or {*_TEXT_KEYS, "messages", "conversations", "instruction", "body"} & set(map(plain_name, row)):
        yield _prompt(row, where)
    else:
        for number, inner in enumerate(page, 1):
            yield _prompt(inner, f"{where}, row {number}")


def _prompt(row: Any, where: str) -> Prompt | None:
    if isinstance(row, str):
        return _prompt_from([{"role": "user", "content": row}]) if row.strip() else None
    if not isinstance(row, dict):
        raise InputError(f'{where} must be text, or an object with "prompt", "messages", "conversations" or "body".')
    plain = {plain_name(key): value for key, value in row.items()}
    fields = {name: plain[plain_name(name)] for name in _REQUEST_FIELDS if plain.get(plain_name(name)) not in _EMPTY}
    if isinstance(body := plain.get("body"), dict):
        plain |= {plain_name(key): value for key, value in body.items()}
        fields |= {key: value for key, value in body.items() if plain_name(key) not in _HANDLED_KEYS}
    if "tools" in fields:
        fields["tools"] = _tools(fields["tools"], where)
    if "conversations" in plain:
        prompt = _share_gpt(_turns_in(plain["conversations"], where), where)
        return prompt and _with_extras(prompt, plain, fields)
    limit, length = _tokens(plain, _LIMIT_KEYS, where), _tokens(plain, _LENGTH_KEYS, where)
    prompt = _prompt_from(
        _messages(plain, where), output_tokens=length or limit, stops_itself=bool(limit and not length)
    )
    return _with_extras(prompt, plain, fields)


def _with_extras(prompt: Prompt, plain: dict[str, Any], fields: dict[str, Any]) -> Prompt:
    """Add the row's system prompt, context and tools to its question."""
    messages = list(prompt.messages)
    if context := _joined(plain, _CONTEXT_KEYS):
        last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
        content = messages[last].get("content") or ""
        if context not in text_of(messages[last]):
            both = [*content, {"type": "text", "text": context}] if type(content) is list else f"{content}\n\n{context}"
            messages[last] = messages[last] | {"content": both}
    if (system := _joined(plain, _SYSTEM_KEYS)) and system not in text_of(messages[0]):
        if messages[0]["role"] == "system":  # Many chat templates take only one.
            system += f"\n\n{text_of(messages.pop(0))}"
        messages.insert(0, {"role": "system", "content": system})
    tools = estimate_tokens(msgspec.json.encode(fields["tools"]).decode()) if "tools" in fields else 0
    return replace(prompt, messages=messages, tokens=_prompt_from(messages).tokens + tools, fields=fields)


def _joined(plain: dict[str, Any], keys: tuple[str, ...]) -> str:
    values = (plain[key] for key in keys if plain.get(key))
    parts = (part for value in values for part in (value if isinstance(value, list) else [value]))
    return "\n\n".join(map(_as_text, parts)).strip()


def _as_text(part: Any) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        part = part["text"]
    return part if isinstance(part, str) else msgspec.json.encode(part).decode()


def _tools(tools: Any, where: str) -> list[dict[str, Any]]:
    """Data sets keep them as JSON in a string, and often without the API's wrapping."""
    with suppress(msgspec.DecodeError, RecursionError):
        tools = msgspec.json.decode(tools) if isinstance(tools, str) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f'{where}: "tools" must be a list of objects.')
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]


def _messages(plain: dict[str, Any], where: str) -> list[dict[str, Any]]:
    text = next((plain[key] for key in _TEXT_KEYS if plain.get(key)), None)
    if "messages" in plain or (isinstance(text, list) and isinstance(text[0], dict)):
        messages = [_with_plain_role(message) for message in _turns_in(plain.get("messages", text), where)]
        while messages and messages[-1].get("role") == "assistant":  # a training file ends with the answer
            messages.pop()
        if not messages or not all("role" in message for message in messages):
            raise InputError(f'{where}: "messages" needs a message from the user, each with a "role".')
        return messages
    if isinstance(text, str):  # A question may stand beside the `text` or the `input` that it is about.
        text = "\n\n".join(dict.fromkeys(plain[key] for key in _TEXT_KEYS if _belongs_in_prompt(key, text, plain)))
    if isinstance(instruction := plain.get("instruction"), str):
        text = f"{instruction}\n\n{text}" if text else instruction
    if not isinstance(text, str) or not text.strip():
        raise InputError(f'{where} has no text under "prompt", "messages", "conversations" or "body".')
    return [{"role": "user", "content": text}]


def _with_plain_role(message: dict[str, Any]) -> dict[str, Any]:
    """A chat template refuses `User`, or leaves its message out."""
    if not isinstance(role := message.get("role"), str):
        return message
    role = unicodedata.normalize("NFKC", role).strip(" .:").lower()
    return message | {"role": {"human": "user", "gpt": "assistant"}.get(role, role)}


def _belongs_in_prompt(key: str, first: str, plain: dict[str, Any]) -> bool:
    """A second text key is appended, unless the row has a `prompt` or the first text already contains it."""
    other = plain.get(key)
    return other == first or (isinstance(other, str) and not plain.get("prompt") and other not in first)


def _share_gpt(turns: list[dict[str, Any]], where: str) -> Prompt | None:
    """The first question, with the length of its answer. Public files hold conversations that lack one."""
    said = []
    for turn in turns:
        role, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
        if not isinstance(role, str) or not isinstance(text, str):
            raise InputError(f'{where}: each turn needs "from" and "value".')
        if role.strip().lower() not in _ROLES:
            raise InputError(f'{where}: a turn is from "{role[:40]}". {did_you_mean(role, _ROLES)}')
        said.append((_ROLES[role.strip().lower()], text))
    asked = [index for index, (role, text) in enumerate(said) if role == "user" and text.strip()]
    if not asked:
        return None
    first = asked[0]
    opening = [{"role": role, "content": text} for role, text in said[: first + 1] if role != "assistant" and text]
    answers = [estimate_tokens(text) for role, text in said[first + 1 : first + 2] if role == "assistant"]
    return _prompt_from(
        opening, output_tokens=answers[0] if answers else None, follow_ups=[said[i][1] for i in asked[1:]]
    )


def _prompt_from(messages: list[dict[str, Any]], **rest: Any) -> Prompt:
    return Prompt(messages=messages, tokens=sum(estimate_tokens(text_of(message)) for message in messages), **rest)


def _turns_in(turns: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"{where}: the conversation must be a list of objects.")
    return [{key.strip().lower(): value for key, value in turn.items()} for turn in turns]


def _tokens(plain: dict[str, Any], keys: tuple[str, ...], where: str) -> int | None:
    value = next((plain[key] for key in keys if plain.get(key) is not None), None)
    digits = str(value).strip().removesuffix(".0")
    if value is not None and not (digits.isdecimal() and len(digits) < 10 and 1 <= int(digits) <= MAX_TOKENS):
        raise InputError(f'{where}: the output length "{value}" must be a whole number from 1 to {MAX_TOKENS:,}.')
    return None if value is None else int(digits)
