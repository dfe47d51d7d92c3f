"""The secrets in the words of any command, by the place of each word."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from msgspec import Struct

from perwatt.deploy.read.safe_values import is_plain_address, is_plain_prose, secret_parts
from perwatt.deploy.text.script import names_engine
from perwatt.deploy.text.shell_syntax import HERE_TEXT, commands_in
from perwatt.engines.flags import flag_name
from perwatt.engines.known import ENGINES
from perwatt.host.secret_shapes import Span, has_secret_shape, is_secret_name
from perwatt.inputs.quoting import SHELL, unquoted
from perwatt.inputs.words import Text, located
from perwatt.records.errors import InputError

_NAME = r"[A-Z_][A-Z\d_]{0,63}"
_BRACED = r"\{(?P<braced>\w{1,64})(?::?(?:[-=+](?P<default>[^{}]{0,4000})|\?(?P<message>[^{}]{0,200})))?\}"
# How each format refers to a variable. A reference is no secret, though its default can be.
COMPOSE_REFERENCE = re.compile(rf"(?<!\$)\$(?:{_NAME}\b|{_BRACED})")
POD_REFERENCE = re.compile(rf"(?<!\$)\$\({_NAME}\)")
ANY_REFERENCE = re.compile(rf"\$\$?(?:[@*\d](?!\w)|{_NAME}\b|\({_NAME}\)|{_BRACED})")
NO_REFERENCE = re.compile("(?!)")

_FLAG = re.compile(r"--[a-zA-Z][\w.+-]{0,80}|-(?!p\w\w)[a-zA-Z]{1,5}\d?|-O\d|--?")
_ASSIGNMENT = re.compile(r"([A-Za-z_][\w.-]*)=")
_SHELLS = ("sh", "bash", "dash", "zsh")
# After these words comes another program.
_PREFIXES = ("exec", "env", "nohup", "sudo", "export", "if", "then", "else", "do", "!", "local", "CMD", "CMD-SHELL")
# The arguments of these programs are subcommands, packages, images and paths.
_TAKE_NAMES = re.compile(
    r"pip3?|uv|apt(?:-get)?|python[\d.]*|set|cd|mkdir|rm|ln|cp|tee|source|\.|docker|podman|hf|huggingface-cli|ray"
    r"|perwatt|route|nvidia-smi|numactl|kill|exit|module|conda|wait"
)
# Flags whose names say too little, and the names by which they are judged.
_PROGRAMS_FLAGS = {
    "docker": {"-v": "--volume", "-p": "--publish", "-w": "--workdir"}
    | dict.fromkeys(
        ("--user", "--pid", "--cap-add", "--cap-drop", "--security-opt", "--group-add", "--tmpfs"), "--name"
    )
    | dict.fromkeys(("--dns", "--net", "--pull", "--log-driver"), "--name"),
    "env": {"-C": "--dir", "-u": "--name"},
    "sudo": {"-u": "--name"},
    "python": {"-m": "--modules"},
    "set": {"-o": "--mode", "-eo": "--mode", "-euo": "--mode", "-euxo": "--mode"},
}
_DOCKER_SWITCHES = ("--rm", "-d", "-i", "-t", "-it", "--detach", "--init", "--privileged")


class Found(NamedTuple):
    word: int  # its index
    name: str  # of its flag or variable, if it has one
    text: str  # the part of the word that is secret


class Scanner(Struct, frozen=True):
    reference: re.Pattern[str] = NO_REFERENCE
    public: Collection[str] = ()  # values that the results name anyway

    def in_value(self, name: str, value: str) -> list[str]:
        if value in self.public:
            return []
        if re.match(r"--[a-z]", value) and re.search(r"(?i)(?:args|flags|opts|options)$", name):
            return [part for _, part in self.in_script(value, engine=True)]
        bare = self.reference.sub(_without_reference, value)
        return [part if part in value else value for part in secret_parts(name, bare)]

    def in_words(self, words: Sequence[str], *, engine: bool = False, has_program: bool = True) -> Iterator[Found]:
        """`engine` says that the words are an engine's arguments, even if its image supplies the program."""
        program = "" if has_program else "unknown"
        flag, is_first_value = "", False
        for index, word in enumerate(words):
            awaits_secret = is_first_value and is_secret_name(flag) and not word.startswith("--")
            wants_program = program in _PREFIXES or not (program or flag)
            head, equals, value = word.partition("=")
            if _FLAG.fullmatch(head) and not awaits_secret and not has_secret_shape(head):
                flag = _long_name(head, program, words, engine=engine)
                is_first_value = not equals and head not in _DOCKER_SWITCHES
                found = self._in_flag(flag, value, engine=engine) if equals else []
            elif program == "CMD-SHELL" or (program in _SHELLS and re.fullmatch(r"-[a-z]*c[a-z]*", flag)):
                engine = program != "CMD-SHELL" and names_engine(word)  # The block passes the next words on to it.
                found, program, flag, is_first_value = self.in_script(word), "engine" if engine else "", "", False
            elif is_first_value:
                found, is_first_value = self._in_flag(flag, word, engine=engine), False
                # The flag may be a switch that we don't know, with the engine's image after it.
                if (found or flag == "--modules") and not awaits_secret and _starts_engine(word):
                    found, program, flag, engine = [], "engine", "", True
            elif _starts_engine(word):
                found, program, flag, engine = [], "engine", "", True
            elif wants_program and (assigned := _ASSIGNMENT.match(word)):
                found = self._named(assigned[1], word[assigned.end() :])
            elif wants_program or PurePath(word).name in _SHELLS:
                program, flag = PurePath(word).name or word, ""
                engine = engine and program not in _SHELLS
                found = [] if word in _PREFIXES else self._named("name", word, "")
            else:
                found = self._in_positional(word, program, flag, words, engine=engine)
            yield from (Found(index, name, text) for name, text in found if text)

    def in_script(self, script: str, *, engine: bool = False) -> list[tuple[str, str]]:
        """The name and the text of each secret, as the script spells it."""
        return [(name, script[start:end]) for start, end, name in self.spans_in_script(script, engine=engine)]

    def spans_in_script(self, script: str, *, engine: bool = False) -> list[Span]:
        found = [Span(*m.span(), "") for m in re.finditer(r"(?<!\S)#.*", script) if not is_plain_prose(m[0])]
        found += [Span(*m.span(), "") for m in re.finditer(HERE_TEXT, script, re.S | re.M)]  # It can hold anything.
        # A name in lower case could be a password that starts with a `$`, unless the script gives it a value.
        own = "|".join({*re.findall(r"(?<![\w-])([a-z_]\w{0,63})=", script)} or ["(?!)"])
        arrays = r"\$\$?\{(?P<array>\w{1,64})\[[@*]\](?::?\+\$\$?\{(?P=array)\[@\]\})?\}"
        scanner = Scanner(re.compile(rf"{ANY_REFERENCE.pattern}|{arrays}|\$\$?(?:{own})\b"), self.public)
        try:
            for command in commands_in(located(script)):
                raw = command.words[command.is_array :]
                words = [word.text for text in raw for word in unquoted(text, SHELL, None)]
                values = [word.value for word in words]
                if _is_message(values, script, raw):
                    continue
                for index, name, text in scanner.in_words(values, engine=engine, has_program=not command.is_array):
                    found += [Span(*span, name) for span in spans_of(text, words[index])]
        except (InputError, RecursionError):
            return [Span(0, len(script), "")]
        return found

    def _in_flag(self, flag: str, value: str, *, engine: bool) -> list[tuple[str, str]]:
        if flag in ("-e", "--env") and not engine:
            name, equals, assigned = value.partition("=")
            return self._named(name, assigned) if equals else self._named("name", name, "")
        if flag == "--label":
            return [] if is_plain_prose(value) else [(flag, value)]
        return (
            []
            if _is_local(value) and is_plain_address(value) and not is_secret_name(flag)
            else self._named(flag, value)
        )

    def _in_positional(
        self, word: str, program: str, flag: str, words: Sequence[str], *, engine: bool
    ) -> list[tuple[str, str]]:
        if engine:  # One more value of the last flag, or the model.
            return self._named(flag or "model", word, flag)
        if word in ("]", "]]", "=", "==", "!=", "!", "{"):
            return []
        if _TAKE_NAMES.fullmatch(program) and "login" not in words[:3]:
            return self._named("name", word, "")
        return self._named("url" if program in ("curl", "wget") else "", word, "")

    def _named(self, place: str, value: str, name: str | None = None) -> list[tuple[str, str]]:
        return [(place if name is None else name, part) for part in self.in_value(place, value)]


def spans_of(part: str, text: Text) -> list[tuple[int, int]]:
    """Where the file has this part of the text."""
    return [text.span_of(*found.span()) for found in re.finditer(re.escape(part), text.value)]


def _without_reference(reference: re.Match[str]) -> str:
    """Its default, or a 0, which is safe in any place."""
    parts = reference.groupdict()
    if has_secret_shape(reference[0].replace(parts.get("default") or "$", " ")):
        return reference[0]
    return parts.get("default") or "0"


def _long_name(flag: str, program: str, words: Sequence[str], *, engine: bool) -> str:
    if engine and not flag.startswith("--") and flag != "-hft":
        names = (flag_name(spec, flag) for spec in ENGINES.values())
        return next((f"--{name}" for name in names if name != flag.lstrip("-")), flag)
    return flag if "login" in words[:3] else _PROGRAMS_FLAGS.get(program.rstrip("0123456789."), {}).get(flag, flag)


def _starts_engine(word: str) -> bool:
    """It is an engine's program, module or image."""
    if not re.fullmatch(r"[\w./:@-]{1,300}", word) or secret_parts("image", word):
        return False
    is_image = "/" in word and any(re.search(spec.image, word) for spec in ENGINES.values())
    return is_image or names_engine(word) or names_engine(f"{word} serve")


def _is_local(url: str) -> bool:
    """A health check's address, which follows a switch such as curl's `-f`."""
    return bool(re.match(r"https?://(?:localhost|127\.0\.0\.1|0\.0\.0\.0)\b", url))


def _is_message(words: Sequence[str], script: str, raw: Sequence[Text]) -> bool:
    """An `echo` of plain prose that is not sent to a file or to another program."""
    if words[:1] != ["echo"]:
        return False
    sent_on = re.compile(r"[ \t]*(?:\|(?!\|)|>(?!&))").match(script, raw[-1].spans[-1][1])
    return not sent_on and is_plain_prose(" ".join(words))
