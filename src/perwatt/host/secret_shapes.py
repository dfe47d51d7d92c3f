"""What tells a secret from harmless text: the name that it goes by, its place in a URL, and how it looks."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

REDACTED = "<redacted>"
LONGEST_LABEL = 20  # `prod-eu-west-1` fits, and a passphrase of four words does not

_SECRET_ENDINGS = re.compile(
    r"(?:(?:^| )(?:token|pass|pw|pwd|pin|pat|auth|authorization|bearer|jwt|cookies?|creds?|dsn|sig|signature|sas|login"
    r"|access|licen[cs]e)"
    r"| keys?|(?:access|auth|api|secret|private|license) ?(?:keys?|token))$"
)
_SECRET_ANYWHERE = re.compile(
    r"passw(?:or)?d|passphrase|secret|credential|api ?key|requirepass|pgpass|(?:basic|master) ?auth"
)
# A model's tokens, a cache's keys, a switch, and where a secret is kept.
_NO_SECRET = re.compile(
    r"\b(?:per|output|total|first|last|next|start|end|eos|bos|pad|unk|sep|eot|eom|eog|lf|mask|stop|image|think) token$"
    r"|\b(?:cache|sort|hash|routing|partition|public|pub|idempotency|input|output|text) keys?$"
    r"|\b(?:max|min|num|enable|disable|allow|use|skip|no)\b| (?:file|path|dir|name|ref)$"
)
_SWITCH = re.compile(r"[01]?|true|false|yes|no|on|off|none|null", re.I)
_REFERENCE = re.compile(r"\$[A-Z_][A-Z\d_]*|\$\{\w+(?::?\?[^}]*|:?-)?\}|\$\(\w+\)|\{\{.*\}\}")
_SPECIAL_TOKEN = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_LABEL = re.compile(r"(?:(?:[A-Z]?[a-z]{1,10}|[A-Z]{1,10}|v?\d{1,4}[a-zA-Z]{0,3})(?:[-_./ ]|$))+")

_LOGIN = re.compile(
    r"""(?<!ssh)(?<!abfs)(?<!abfss)://(?P<login>[^/\s:@"'\[]*+:(?!\d+[/,?])[^\s"']{1,200}|[^/\s"'?]+)@"""
    r"""|(?<![^\s="'])(?P<bare>[\w.-]++:[^/\s@"']{1,200}+)@(?!sha\d)"""
)
_QUERY = re.compile(r"""[?&](?P<name>[\w-]{1,60})=(?P<value>[^\s&#'"]+)""")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,80}+)\\?["']?\s{0,3}[=:]""")
_PAIR = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80}+)(?=(?P<joint>\\?["']?\s{0,3}(?:=(?!=)|:))\s{0,3}(?:SecretStr\()?\[?"""
    r"""(?:\\?(?P<quote>["'])(?:(?:Bearer|Basic|Token) )?(?P<quoted>[^\n]{1,4000}?)\\?(?P=quote)"""
    r"""|["']?(?:(?:Bearer|Basic|Token)(?: |%20))?(?P<value>[^\s'",;&\])}{]+)))"""
)
_KEY_IN_PROSE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d][^\s=/`]{5,}=*|[A-Za-z]{20,}")
_FLAG = re.compile(r"""(?<![\w-])(?P<name>--[\w.-]{1,80}+)\s+(?P<value>[^\s"'$-]\S*)""")
_SCHEME = re.compile(r"\b(?:[Bb]earer|Basic(?= [A-Za-z\d+/]{4,}={0,2}(?![\w-])))\s+(?P<value>[\w.~+/=-]{6,})")
_ISSUED = re.compile(
    rf"\b(?:hf_[A-Za-z0-9]{{20,}}|(?:sk|glpat|nvapi|xox[bp])-[\w-]{{20,}}|(?:gh[pous]|github_pat)_\w{{20,}}"
    rf"|A[KS]IA[A-Z0-9]{{16}}|eyJ[\w-]{{8,}}\.[\w-]{{8,}}\.[\w-]*)|{REDACTED}"
)
_KEY_MATERIAL = re.compile(r"-----BEGIN |\$(?:apr1|2[aby]|[156y]|argon2\w{1,2})\$|\{S?SHA\}")
_LOGIN_FLAG = re.compile(r"(?<!\S)(?:-u|--user)[ =]\S{0,80}?[a-zA-Z]:\S|\blogin\b.{0,200} -p ?\S")
_LAST_PAIR = re.compile(r"""(?<![\w.-])([\w.-]{1,80}+)["']?(?: ?= ?(\S+)|: *(\S+)[ \t]*$)""", re.M)


class Span(NamedTuple):
    start: int
    end: int
    name: str  # what the text calls it, if anything


def name_words(name: str) -> str:
    """`x-api-key`, `X_API_KEY_2` and `xApiKey` are all `x api key`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """For a flag, a variable or a header: `--api-key` and `HF_TOKEN` are secret, `--max-num-batched-tokens` is not."""
    words = name_words(name)
    named = _SECRET_ENDINGS.search(words) or _SECRET_ANYWHERE.search(words)
    return name == "-hft" or (bool(named) and not _NO_SECRET.search(words))


def says_nothing(value: str) -> bool:
    """A switch, a reference to a variable or one of a model's special tokens: harmless under any name."""
    return value != REDACTED and any(kind.fullmatch(value) for kind in (_SWITCH, _REFERENCE, _SPECIAL_TOKEN))


def is_switch(value: str) -> bool:
    return bool(_SWITCH.fullmatch(value))


def is_label(value: str) -> bool:
    """A few plain words and small numbers, as people name things."""
    return len(value) <= LONGEST_LABEL and bool(_LABEL.fullmatch(value)) and not _SECRET_ANYWHERE.search(value.lower())


def looks_random(value: str) -> bool:
    """It has a long run of letters and digits that is no name, as `Qwen2ForCausalLM` is."""
    return REDACTED in value or any(map(_is_random_run, re.findall(r"[A-Za-z0-9]{12,}", value)))


def _is_random_run(run: str) -> bool:
    digits, capitals = sum(map(str.isdigit, run)), sum(map(str.isupper, run))
    mixes_cases = len(run) >= 20 and len(run) / 3 <= capitals < len(run)
    return 3 <= digits < len(run) or mixes_cases


def has_secret_shape(text: str) -> bool:
    """It holds a random string, a password, a password's hash, a PEM block, a login or a key of a known issuer."""
    if looks_random(text) or _KEY_MATERIAL.search(text) or any(_by_place(text)) or any(_by_look(text)):
        return True
    joined = re.sub(r"""[!#$%&*?^~+@'"\\`(){}\[\]<>|;]""", "", text)  # Passwords are often asked to have a symbol.
    return any(map(_is_like_a_password, re.findall(r"[A-Za-z0-9]{8,}", joined)))


def _is_like_a_password(run: str) -> bool:
    """It mixes both cases with digits, and not as a name such as `Qwen2ForCausalLM` does."""
    numbers = re.findall(r"\d+", run)
    if not numbers or run.islower() or run.isupper() or run.isdigit():
        return False
    return not run[0].isupper() or len(numbers) > 1 or len(numbers[0]) > 2


def names_a_secret(text: str) -> bool:
    """It gives a value to a secret's name, as a line that was commented out does."""
    pairs = ((name, assigned or stated) for name, assigned, stated in _LAST_PAIR.findall(text))
    is_given = any(is_secret_name(name) and not says_nothing(value) for name, value in pairs)
    return is_given or any(_by_name(text)) or bool(_LOGIN_FLAG.search(text))


def secret_spans(text: str) -> list[Span]:
    """The parts of any text that show themselves to be secrets, in order."""
    return apart([*_by_place(text), *_by_name(text), *_by_look(text)])


def apart(spans: list[Span]) -> list[Span]:
    """In order. Spans that overlap become one, with the name of the one that was listed first."""
    joined: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and span.start < joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(span.end, joined[-1].end))
        else:
            joined.append(span)
    return joined


def _by_place(text: str) -> Iterator[Span]:
    for match in _LOGIN.finditer(text) if "@" in text else ():
        part = "login" if match["login"] else "bare"
        if not says_nothing(match[part].rpartition(":")[2]) or match[part].endswith(":"):
            yield Span(*match.span(part), "login")
    for match in _QUERY.finditer(text):
        if (match["name"].lower() in ("key", "code") or is_secret_name(match["name"])) and match["value"][0] != "$":
            yield Span(*match.span("value"), match["name"])


def _by_name(text: str) -> Iterator[Span]:
    done = 0
    for named in _NAME.finditer(text):
        # Only a secret's value is looked at, and only once, so that the time is linear.
        if named.start() < done or not is_secret_name(named[1]) or not (match := _PAIR.match(text, named.start())):
            continue
        done = max(match.end("value"), match.end("quoted"))
        part = "quoted" if match["quoted"] else "value"
        name, value = match["name"], match[part]
        if says_nothing(value) or value.startswith("$"):
            continue
        # "Never reveal a password: refuse." and "per token: `perwatt bench`" are prose. A key mixes letters and digits.
        is_prose = match["joint"] == ":" and name.isalpha() and name.lower() not in ("authorization", "cookie")
        if not is_prose or (_KEY_IN_PROSE.fullmatch(value) and not is_label(value)):
            yield Span(*match.span(part), name)
    for match in _FLAG.finditer(text):
        if is_secret_name(match["name"]) and not (match["value"].isalpha() and is_label(match["value"])):
            yield Span(*match.span("value"), match["name"])


def _by_look(text: str) -> Iterator[Span]:
    for match in _SCHEME.finditer(text):
        if not is_label(match["value"].rstrip(".")) and not (match["value"].isalpha() and match["value"].islower()):
            yield Span(*match.span("value"), "")
    for match in _ISSUED.finditer(text):
        if "-" not in match[0][:6] or looks_random(match[0]):  # sk-telecom-assistant is a model
            yield Span(*match.span(), "")
