"""One streamed reply: bytes and their times go in, token counts and times come out. There is no I/O here."""

import json
import math
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from perwatt.host.secrets import Redactor
from perwatt.records.failure import Failure, FailureKind

MAX_FRAME_BYTES = 8 << 20
_FAILED_FINISHES = ("abort", "error")


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    reasoning_tokens: int | None = None  # where SGLang puts it


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct, gc=False):
    function: _Function | None = None


class _Reasoning(Struct, gc=False):
    text: str | None = None
    summary: str | None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # some versions of vLLM send the same text under both names
    reasoning_details: list[_Reasoning] | None = None  # from OpenRouter and MiniMax, alone or beside `reasoning`
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None  # from a server that does not stream
    text: str | None = None
    finish_reason: str | None = None
    usage: Usage | None = None


class _Frame(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    message: Any = None  # old vLLM's errors have no `error` around them


_decode = msgspec.json.Decoder(_Frame, strict=False).decode


@dataclass(slots=True)
class Window:
    """Shared by all replies of a run, and filled in once the edges are known."""

    start_s: float = math.inf
    end_s: float = math.inf


class Reply:
    """`count` is the server's running total of tokens where it sends one, and else the number of chunks with text."""

    def __init__(self, window: Window | None = None, redactor: Redactor | None = None) -> None:
        self._redactor = redactor
        self.window = window or Window()
        self.status = 200
        self.ended = False
        self.failure: Failure | None = None
        self.texts: list[str] = []
        self.gaps_s: list[float] = []  # before each chunk that arrived inside the window, but the first
        self.usage: Usage | None = None
        self.has_running_usage = False
        self._streamed_reasoning = False
        self.first_s: float | None = None
        self.last_s: float | None = None
        self.count = self.count_at_first = self.count_at_window_start = self.count_at_window_end = 0
        self._finish_reason: str | None = None
        self._is_stream = self._in_error_event = False
        self._part_of_line = self._part_of_frame = b""
        self._body = bytearray()  # whatever is no part of an event stream

    @property
    def hidden_tokens(self) -> int:
        """Reasoning tokens that the usage counts, but that came in no chunk. They preceded the first one."""
        if not self.usage or self._streamed_reasoning or self.has_running_usage:
            return 0
        details = self.usage.completion_tokens_details
        reasoning = (details and details.reasoning_tokens) or self.usage.reasoning_tokens
        if not reasoning or "</think>" in "".join(self.texts):  # Without a parser, reasoning streams as content.
            return 0
        return max(min(reasoning, (self.usage.completion_tokens or 0) - len(self.texts)), 0)

    def feed(self, data: bytes, now_s: float) -> None:
        if self._part_of_line:
            data, self._part_of_line = self._part_of_line + data, b""
        lines = data.splitlines()
        if lines and data[-1] not in b"\r\n":
            self._part_of_line = lines.pop()
            if len(self._part_of_line) > MAX_FRAME_BYTES:
                self.fail("malformed", f"a frame is longer than the limit of {MAX_FRAME_BYTES >> 20} MB")
        for line in lines:
            if line and not self.ended:
                if line[:7] == b"data: {" and not (self._part_of_frame or self._in_error_event):
                    self._is_stream = True
                    self._frame(line[6:], now_s)
                else:
                    self._other_line(line, now_s)

    def close(self, now_s: float, *, whole: bool = True) -> None:
        """No more will come. `whole` says that the HTTP message had its proper end."""
        if whole:
            self.feed(b"\n", now_s)
        if whole and self.status == 200 and not self._is_stream and not self.ended:
            if self._body.lstrip()[:1] != b"{":
                self.fail("malformed", f"the reply is no event stream: {cause_in(bytes(self._body))}")
            else:
                self._frame(bytes(self._body), now_s)
                self._finish_reason = self._finish_reason or "stop"
        if self.status != 200:
            self.fail("http", cause_in(bytes(self._body)))
        elif whole and self._finish_reason:
            self._end(now_s)
        else:
            self.fail("closed", "the stream was cut before its end")

    def fail(self, kind: FailureKind, text: str) -> None:
        if not self.ended:
            self.ended = True
            text = self._redactor.quotation(text) if self._redactor else text
            self.failure = Failure(kind, None, text) if self.status == 200 else Failure.http(self.status, text)

    def _other_line(self, line: bytes, now_s: float) -> None:
        field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        value = value.strip()
        if field == b"event":
            self._in_error_event = value == b"error"
        elif field == b"error" or (field == b"data" and self._in_error_event):  # the first is old llama.cpp's
            self.fail("server-error", f"error frame: {cause_in(value)}")
        elif field == b"data":
            self._is_stream = True
            if value == b"[DONE]":
                self._end(now_s)
            elif self._part_of_frame or value[:1] == b"{":
                value, self._part_of_frame = self._part_of_frame + value, b""
                self._frame(value, now_s)
        elif self._is_stream and line[:1] == b"{":  # a proxy that gives up writes its error straight into the stream
            self._frame(line, now_s)
        elif field not in (b"", b"id", b"retry"):
            self._body += line
            if len(self._body) > MAX_FRAME_BYTES:
                self.fail("malformed", f"the reply is no event stream: {cause_in(bytes(self._body[:200]))}")

    def _frame(self, data: bytes, now_s: float) -> None:
        try:
            frame = _decode(data)
        except (ValueError, RecursionError) as error:
            frame = self._decode_with_care(data, error)
        if frame.error or (frame.message and not frame.choices):
            return self.fail("server-error", f"error frame: {cause_in(data)}")
        usage = frame.usage
        for choice in frame.choices or ():
            if reasoning := _reasoning_in(delta := choice.delta or choice.message):
                self._streamed_reasoning = True
            text, usage = choice.text or reasoning + _text_in(delta), usage or choice.usage
            if choice.finish_reason:
                self._finish_reason = choice.finish_reason
            elif not self.count and usage and usage.completion_tokens:
                self.has_running_usage = True
            if text:
                self.texts.append(text)
            # Special tokens have no text, so only the running total shows them.
            count = (usage.completion_tokens or 0) if usage and self.has_running_usage else 0
            if text or count > self.count:
                self._arrived(count or self.count + 1, now_s)
        if usage:
            self.usage = usage
        return None

    def _arrived(self, count: int, now_s: float) -> None:
        self.count, before_s, self.last_s = count, self.last_s, now_s
        if self.first_s is None:
            self.first_s, self.count_at_first = now_s, count
        if now_s <= self.window.end_s:
            self.count_at_window_end = count
            if now_s < self.window.start_s:
                self.count_at_window_start = count
            elif before_s is not None:
                self.gaps_s.append(now_s - before_s)

    def _decode_with_care(self, data: bytes, error: Exception) -> _Frame:
        """A frame may span several `data:` lines, and a token may be half a character, which msgspec refuses."""
        try:
            return msgspec.convert(json.loads(data.decode(errors="replace")), _Frame, strict=False)
        except (ValueError, RecursionError):
            if "truncated" in str(error) and len(data) < MAX_FRAME_BYTES >> 4:
                self._part_of_frame = data
            else:
                self.fail("malformed", f"malformed frame: {_short(data.decode(errors='replace'))}")
            return _Frame()

    def _end(self, now_s: float) -> None:
        if not self.count and self.usage and self.usage.completion_tokens:
            self._arrived(1, now_s)  # tokens without any text
        if self._part_of_frame:
            self.fail("malformed", f"malformed frame: {_short(self._part_of_frame.decode(errors='replace'))}")
        elif self._finish_reason in _FAILED_FINISHES:
            self.fail("server-error", f'the server gave up on the request (finish_reason "{self._finish_reason}")')
        elif not self.count or self.status != 200:
            self.fail("no-tokens", "the reply holds no tokens")
        self.ended = True


def _reasoning_in(delta: _Delta | None) -> str:
    if delta is None:
        return ""
    if (text := delta.reasoning or delta.reasoning_content) or not delta.reasoning_details:
        return text or ""
    return "".join(part.text or part.summary or "" for part in delta.reasoning_details)


def _text_in(delta: _Delta | None) -> str:
    if delta is None:
        return ""
    text = delta.content or delta.refusal or ""
    for call in delta.tool_calls or ():
        if call.function:
            text += f"{call.function.name or ''}{call.function.arguments or ''}"
    return text


def cause_in(body: bytes) -> str:
    """The message of an error body, whichever way it is wrapped."""
    cause: Any = body.decode(errors="replace")
    try:
        cause = json.loads(cause)
    except (ValueError, RecursionError):
        return _short(cause) or "no message"
    for key in ("error", "detail", "message"):
        cause = (cause.get(key) or cause) if isinstance(cause, dict) else cause
    return _short(str(cause))


def _short(text: str) -> str:
    words = " ".join(text[:2000].split())
    # A cut falls between words, so that no part of an echoed key escapes redaction.
    words = words if len(words) <= 300 else f"{words[:300].rpartition(' ')[0]} ..."
    return "".join(character if character.isprintable() else "?" for character in words)
