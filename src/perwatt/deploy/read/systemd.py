"""A systemd unit."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from perwatt.deploy.deployment import INSTALLED, Deployment
from perwatt.deploy.places import replica_ports, shares_gpus
from perwatt.deploy.read.command_scan import ANY_REFERENCE, Scanner, spans_of
from perwatt.deploy.read.definition import CannotChange, Written, check_routable, lasts_at_least
from perwatt.deploy.read.drop_ins import drop_ins
from perwatt.deploy.read.edits import changed_to
from perwatt.deploy.read.host import HostDefinition
from perwatt.deploy.read.safe_values import is_plain_prose
from perwatt.deploy.text.script import names_engine, unseen_flags
from perwatt.engines.address import on_loopback
from perwatt.engines.docker import split_docker
from perwatt.inputs.quoting import SYSTEMD, split
from perwatt.inputs.variables import NAME, Variables, plain_text, read_text, read_variables
from perwatt.inputs.words import (
    Span,
    Text,
    Word,
    fixed_word,
    located,
    values_of,
    with_word,
)
from perwatt.records.errors import InputError

_CONTINUED = r"\\\n(?:[ \t]*[#;].*\n)*"  # Comments may stand between continued lines.
_LINE = re.compile(rf"^[ \t]*(?:[#;].*|\[(\w+)\]|(\w+)[ \t]*=[ \t]*((?:{_CONTINUED}|\\.|[^\\\n])*))", re.M)
# Settings of a unit whose values are names, paths or numbers.
_NAME_KEY = re.compile(
    r"After|Before|Wants|Requires\w*|BindsTo|PartOf|Conflicts|WantedBy|RequiredBy|Also|On(?:Failure|Success)|User|\w*Groups?"
    r"|Slice|UMask|Nice|Standard(?:Output|Error)|UnsetEnvironment|PassEnvironment|LoadCredential|\w*Capabilit\w+|CPU\w+"
    r"|(?:Restart|Kill|Limit|Timeout|StartLimit|Syslog|Protect|Private|Restrict|Memory|Tasks|OOM|Device|Condition|Notify)\w*"
    r"|\w*Label\w+|UserNS|Pull|AutoUpdate|Pod|Secret"
)
_ROUTER_UNIT = """\
[Unit]
Description=perwatt's router
Wants={replicas}
After={replicas}

[Service]
ExecStart={command}
{user}Restart=on-failure
TimeoutStopSec=5min

[Install]
WantedBy={target}
"""


class SystemdUnit(HostDefinition):
    noun = "instance"
    section, start_key = "Service", "ExecStart"  # where the engine is described, and the key that must be there

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        is_unit = all(re.search(rf"^[ \t]*{mark}", text, re.M) for mark in (rf"\[{cls.section}\]", cls.start_key))
        return {path.stem.partition("@")[2]: True} if is_unit else None

    def read(self) -> None:
        self._read_drop_ins()
        if len(starts := self._values("ExecStart")) != 1:
            raise InputError("it needs one ExecStart")
        env = self._environment("Service")
        words = self._words(starts[0].decoded(r"^[-@:+!]+", lambda _: ""), env)
        if re.search(r"\b(?:docker|podman)[- ]compose\b", " ".join(values_of(words[:2]))):
            raise InputError("it starts Compose. Give --from the Compose file")
        launch = self.launch_of(words, {**os.environ, **env})
        values = values_of(self.words)
        if not self.kind and not names_engine(" ".join(values)) and not split_docker(values):
            raise unseen_flags(values[0])
        folders = [self._specified(text).value.lstrip("-") for text in self._values("WorkingDirectory")]
        enter = ["env", "-C", os.path.expanduser(folders[-1])] if folders else []  # noqa: PTH111
        assigned = (f"{name}={value}" for name, value in (env | launch.env).items())
        self.line = (*assigned, *enter, *launch.wrapper, *values)
        if self._values("ExecStartPre"):
            self.notes.append("A trial does not run the unit's ExecStartPre.")

    def _read_drop_ins(self) -> None:
        texts = (plain_text(read_text(path)) for path in drop_ins(self.path, self.name))
        self._whole = "\n".join([self.text, *texts])

    def _values(self, key: str, section: str | None = None) -> list[Text]:
        """An empty one clears those before it."""
        now, found = "", list[Text]()
        for line in _LINE.finditer(self._whole):
            now = line[1] or now
            if now == (section or self.section) and line[2] == key:
                written = located(line[3], line.start(3))
                found = found if line[3].strip() else []
                found += [written.decoded(_CONTINUED, lambda _: " ")] if line[3].strip() else []
        return found

    def _texts(self, key: str, section: str | None = None) -> list[str]:
        return [text.value.strip() for text in self._values(key, section)]

    def _words(self, text: Text, env: dict[str, str]) -> list[Word]:
        """Those of a drop-in can't be changed in place."""
        words = [new for word in self._split(text) for new in self._expanded(word, env)]
        return words if text.spans[0][0] < len(self.text) else [fixed_word(word.value) for word in words]

    def _split(self, text: Text) -> list[Word]:
        words = split(text, SYSTEMD, text.spans[0][0])
        return [word.decoded(self._specified(word.text), _without_specifiers) for word in words]

    def _specified(self, text: Text) -> Text:
        known = {"%": "%", "h": str(Path.home()), "n": self.path.name, "N": self.path.stem, "t": "/run", "E": "/etc"}
        known |= {"i": self.name, "I": self.name.replace("-", "/")} if self.name else {}
        known |= {"p": self.path.stem.partition("@")[0], "S": "/var/lib", "C": "/var/cache", "L": "/var/log"}

        def meaning(match: re.Match[str]) -> str:
            if match[1] not in known:
                way_out = ". Name the instance after the file, as FILE:NAME" if match[1] in "iI" else ""
                raise InputError(f"perwatt can't work out {match[0]}{way_out}")
            return known[match[1]]

        return text.decoded(r"%([%A-Za-z])", meaning, _without_specifiers)

    def _expanded(self, word: Word, env: dict[str, str]) -> list[Word]:
        """`$NAME` alone is split into words. `${NAME}` is put in as it is, wherever it stands."""
        variables = Variables({"HOME": str(Path.home()), "PATH": os.defpath, **env}, self.unset)
        text = word.text
        if re.fullmatch(rf"\${NAME}", word.value):
            text = text.decoded(r".+", lambda match: variables.value_of(match[0], optional=True))
            return [word.decoded(part.text, _without_variables) for part in split(text, SYSTEMD, word.run)]
        text = text.decoded(rf"\$\$|\$\{{{NAME}\}}", lambda match: variables.value_of(match[0]), _without_variables)
        return [word.decoded(text, _without_variables)]

    def _assignments(self, section: str) -> Iterator[tuple[Word, str, str]]:
        for word in (word for text in self._values("Environment", section) for word in self._split(text)):
            if match := re.fullmatch(rf"({NAME})=(.*)", word.value, re.S):
                yield word, match[1], match[2]

    def _environment(self, section: str) -> dict[str, str]:
        env, private = {name: value for _, name, value in self._assignments(section)}, dict[str, str]()
        for given in (self._specified(text).value.strip() for text in self._values("EnvironmentFile", section)):
            if os.access(path := self.path.absolute().parent / given.removeprefix("-"), os.R_OK):
                private |= read_variables(path, None)
            elif not given.startswith("-") or os.path.lexists(path):
                self.needs.append(f"its EnvironmentFile: make {path} readable, or run with sudo")
        self.private |= private
        unset = [word.value for text in self._values("UnsetEnvironment", section) for word in self._split(text)]
        return {name: value for name, value in (env | private).items() if name not in unset}

    def with_own_variable(self, name: str, value: str | None) -> str:
        found = [word for word, named, _ in self._assignments(self.section) if named == name]
        if value is not None and found and found[-1].end <= len(self.text):
            return with_word(self.text, found[-1], f"{name}={value}")
        return self._with_line(f"UnsetEnvironment={name}" if value is None else environment_line(name, value))

    def _with_line(self, line: str, section: str | None = None) -> str:
        """Before the command, or first in another section."""
        if section in (None, self.section):
            at = [found.start() for found in _LINE.finditer(self.text) if found[2] == self.start_key][-1]
            return f"{self.text[:at]}{line}\n{self.text[at:]}"
        if header := re.search(rf"^[ \t]*\[{section}\].*\n", self.text, re.M):
            return f"{self.text[: header.end()]}{line}\n{self.text[header.end() :]}"
        return f"{self.text.removesuffix(chr(10))}\n\n[{section}]\n{line}\n"

    def with_grace_period(self, seconds: int) -> Written:
        unit, timeouts = self, self._texts("TimeoutStopSec") or self._texts("TimeoutSec")
        if not timeouts or not lasts_at_least(timeouts[-1], seconds):
            unit = unit.reread(unit._with_setting("TimeoutStopSec", str(seconds)))
        if not unit.command.docker and unit._texts("KillMode")[-1:] in ([], ["control-group"]):
            return Written(unit._with_setting("KillMode", "mixed"))  # A worker exits at once on its own SIGTERM.
        return HostDefinition.with_grace_period(unit, seconds)

    def _with_setting(self, key: str, value: str, section: str | None = None) -> str:
        if not (written := self._values(key, section)):
            return self._with_line(f"{key}={value}", section)
        start, end = written[-1].span_of(0, len(written[-1].value))
        if start > len(self.text):
            raise CannotChange(f"a drop-in sets {key}, which must be {value}")
        return self.text[:start] + value + self.text[end:]

    def with_layout(self, deployment: Deployment) -> Written:
        """A unit has no field for replicas, so each is a unit, behind the router's."""
        if self.command.docker or "@" in self.path.name:
            raise CannotChange("a router can't be put before a template, or a unit that starts a container")
        if self._whole != self.text:
            raise CannotChange("its drop-ins would not apply to the other replicas' units")
        check_routable(deployment)
        stem, units = self.path.stem, dict[str, str]()
        for number, (replica, port) in enumerate(zip(deployment.replicas, replica_ports(deployment), strict=True), 1):
            name = self.path.name if number == 1 else f"{stem}-{number}.service"
            units[name] = changed_to(self, self.command, on_loopback(replica, port), with_gpus=True).text
        router = _ROUTER_UNIT.format(
            replicas=" ".join(units),
            command=exec_words([sys.executable, "-m", "perwatt", "route", f"{INSTALLED}/router.yaml"]),
            user="".join(f"User={text.value}\n" for text in self._values("User")),
            target="default.target" if "default.target" in self.text else "multi-user.target",
        )
        steps = [
            f"Install the router's file: `sudo install -Dm644 -t {INSTALLED} router.yaml`",
            f"Install the new units too, and enable {stem}-router.service, which takes the engine's address.",
        ]
        if shares_gpus(deployment):
            steps.append("Replicas that share a GPU must start one at a time: each measures its free memory.")
        return Written(units.pop(self.path.name), units | {f"{stem}-router.service": router}, steps)

    def secret_spans(self, text: str, public: Collection[str]) -> list[Span]:
        comments = re.finditer(r"^[ \t]*[#;].*", text, re.M)
        spans, at = [comment.span() for comment in comments if not is_plain_prose(comment[0])], 0
        for line in _LINE.finditer(text + "\n#"):
            spans += [(at, line.start())] if text[at : line.start()].strip() else []  # It is no line that we know.
            at = line.end()
            try:
                spans += _secret_spans(line[2], located(line[3], line.start(3)), public) if line[3] else []
            except InputError:
                spans.append(line.span(3))
        return spans


def _secret_spans(key: str, written: Text, public: Collection[str]) -> Iterator[Span]:
    text = written.decoded(_CONTINUED, lambda _: " ")
    if key.startswith("Exec"):
        words = split(text.decoded(r"^[-@:+!]+", lambda _: ""), SYSTEMD, None)
        # A Quadlet's `Exec` holds the arguments of its image's entry point.
        has_program = key != "Exec" or any(word.value.endswith("sh") for word in words[:1])
        scanner = Scanner(ANY_REFERENCE, public)
        for index, _, part in scanner.in_words(values_of(words), engine=not has_program, has_program=has_program):
            yield from spans_of(part, words[index].text)
    elif key == "PodmanArgs":
        yield from (
            span for _, part in Scanner().in_script(f"podman run {text.value}") for span in spans_of(part, text)
        )
    elif key == "Environment":
        for word in split(text, SYSTEMD, None):
            name, equals, value = word.value.partition("=")
            for part in Scanner(public=public).in_value(*((name, value) if equals else ("", name))):
                yield from spans_of(part, word.text)
    elif Scanner().in_value("name" if _NAME_KEY.fullmatch(key) else key, text.value.strip()):
        yield written.span_of(0, len(written.value))


def _without_specifiers(text: str) -> str:
    return text.replace("%", "%%")


def _without_variables(text: str) -> str:
    return text.replace("$", "$$")


def environment_line(name: str, value: str) -> str:
    return f"Environment={SYSTEMD.spell(_without_specifiers(f'{name}={value}'))}"


def exec_words(words: list[str]) -> str:
    return " ".join(SYSTEMD.spell(_without_specifiers(_without_variables(word))) for word in words)
