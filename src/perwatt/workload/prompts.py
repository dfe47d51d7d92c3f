"""Real prompts: one a line in a text file, or JSON Lines, ShareGPT or an OpenAI Batch file."""

from typing import Any

from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.load import MAX_TOKENS
from perwatt.workload import files
from perwatt.workload.files import plain_name
from perwatt.workload.request import Prompt

MAX_MB = 1024  # the usual ShareGPT file has 640
CHARACTERS_PER_TOKEN = 4

_TEXT_KEYS = ("prompt", "text", "input", "question", "content", "query", "textinput")
_LIMIT_KEYS = ("maxcompletiontokens", "maxtokens")
_LENGTH_KEYS = ("outputtokens", "outputlength", "outputlen")
_OURS = {"model", "messages", "prompt", "stream", "stream_options", "max_tokens", "max_completion_tokens"}
_ANSWERING = ("gpt", "chatgpt", "assistant", "model", "bot", "bing", "bard", "function_call", "observation", "tool")
_ROLES = {"human": "user", "user": "user", "system": "system"} | dict.fromkeys(_ANSWERING, "assistant")


def estimate_tokens(text: str) -> int:
    return max(1, round(len(text) / CHARACTERS_PER_TOKEN))


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content)


@files.once_per_version
def read_prompts(path: str) -> list[Prompt]:
    data, suffix = files.read_data(path, MAX_MB), path.lower().rpartition(".")[2]
    if suffix in ("csv", "tsv"):
        raise InputError(f"{path}: prompts come one a line in a .txt file, or as JSON Lines. For lengths, use --trace.")
    if suffix in ("json", "jsonl", "ndjson") or (suffix != "txt" and files.is_json(data)):
        found = (_prompt(row, f"{path}, {place}") for place, row in files.json_rows(data, path))
    else:
        found = (_prompt(line.strip(), path) for line in files.lines_of(data, path))
    prompts = list(filter(None, found))
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    return prompts


def _prompt(row: Any, where: str) -> Prompt | None:
    if isinstance(row, str):
        return _made([{"role": "user", "content": row}]) if row.strip() else None
    if not isinstance(row, dict):
        raise InputError(f'{where} must be text, or an object with "prompt", "messages", "conversations" or "body".')
    plain = {plain_name(key): value for key, value in row.items()}
    fields = {}
    if isinstance(body := plain.get("body"), dict):
        plain = {plain_name(key): value for key, value in body.items()}
        fields = {key: value for key, value in body.items() if key.lower() not in _OURS}
    if "conversations" in plain:
        return _share_gpt(_listed(plain["conversations"], where), where)
    limit, length = _tokens(plain, _LIMIT_KEYS, where), _tokens(plain, _LENGTH_KEYS, where)
    messages = _messages(plain, where)
    return _made(messages, output_tokens=length or limit, stops_itself=bool(limit and not length), fields=fields)


def _messages(plain: dict[str, Any], where: str) -> list[dict[str, Any]]:
    if "messages" in plain:
        messages = _listed(plain["messages"], where)
        while messages and messages[-1].get("role") == "assistant":  # a training file ends with the answer
            messages.pop()
        if not messages or not all("role" in message for message in messages):
            raise InputError(f'{where}: "messages" needs a message from the user, each with a "role".')
        return messages
    text = next((plain[key] for key in _TEXT_KEYS if plain.get(key)), None)
    if isinstance(instruction := plain.get("instruction"), str):
        text = f"{instruction}\n\n{text}" if text else instruction
    if not isinstance(text, str) or not text.strip():
        raise InputError(f'{where} has no text under "prompt", "messages", "conversations" or "body".')
    return [{"role": "user", "content": text}]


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
    return _made(opening, output_tokens=answers[0] if answers else None, follow_ups=[said[i][1] for i in asked[1:]])


def _made(messages: list[dict[str, Any]], **rest: Any) -> Prompt:
    return Prompt(messages=messages, tokens=sum(estimate_tokens(text_of(message)) for message in messages), **rest)


def _listed(turns: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"{where}: the conversation must be a list of objects.")
    return [{key.strip().lower(): value for key, value in turn.items()} for turn in turns]


def _tokens(plain: dict[str, Any], keys: tuple[str, ...], where: str) -> int | None:
    value = next((plain[key] for key in keys if plain.get(key) is not None), None)
    digits = str(value).strip().removesuffix(".0")
    if value is not None and not (digits.isdecimal() and len(digits) < 10 and 1 <= int(digits) <= MAX_TOKENS):
        raise InputError(f'{where}: the output length "{value}" must be a whole number from 1 to {MAX_TOKENS:,}.')
    return None if value is None else int(digits)
