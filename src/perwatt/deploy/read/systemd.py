"""A systemd unit."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from perwatt.deploy.deployment import INSTALLED, Deployment
from perwatt.deploy.places import replica_ports, shares_gpus
from perwatt.deploy.read.command_scan import ANY_REFERENCE, Scanner, spans_of
from perwatt.deploy.read.definition import CannotChange, Definition, Written, lasts_at_least
from perwatt.deploy.read.edits import changed_to
from perwatt.deploy.read.safe_values import is_plain_prose
from perwatt.deploy.text.script import launch_in, names_engine, unseen_flags
from perwatt.engines.address import on_loopback
from perwatt.engines.docker import split_docker
from perwatt.inputs.quoting import SYSTEMD, split
from perwatt.inputs.variables import NAME, Variables, read_text, read_variables
from perwatt.inputs.words import (
    Span,
    Text,
    Word,
    located,
    values_of,
    with_word,
    with_words_after,
    without_words,
)
from perwatt.pace.file import MOUNTED
from perwatt.records.errors import InputError

_CONTINUED = r"\\\n(?:[ \t]*[#;].*\n)*"  # Comments may stand between continued lines.
_LINE = re.compile(rf"^[ \t]*(?:[#;].*|\[(\w+)\]|(\w+)[ \t]*=[ \t]*((?:{_CONTINUED}|\\.|[^\\\n])*))", re.M)
# Settings of a unit whose values are names, paths or numbers.
_NAME_KEY = re.compile(
    r"After|Before|Wants|Requires\w*|BindsTo|PartOf|Conflicts|WantedBy|RequiredBy|Also|On(?:Failure|Success)|User|\w*Groups?"
    r"|Slice|UMask|Nice|Standard(?:Output|Error)|UnsetEnvironment|PassEnvironment|LoadCredential|\w*Capabilit\w+|CPU\w+"
    r"|(?:Restart|Kill|Limit|Timeout|StartLimit|Syslog|Protect|Private|Restrict|Memory|Tasks|OOM|Device|Condition|Notify)\w*"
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


class SystemdUnit(Definition):
    noun = "instance"

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        is_unit = re.search(r"^[ \t]*\[Service\]", text, re.M) and re.search(r"^[ \t]*ExecStart", text, re.M)
        return {path.stem.partition("@")[2]: True} if is_unit else None

    def read(self) -> None:
        drop_ins = sorted(self.path.with_name(f"{self.path.name}.d").glob("*.conf"))
        self._whole = "\n".join([self.text, *map(read_text, drop_ins)])
        starts = self._values("ExecStart")
        if len(starts) != 1 or starts[0].spans[0][0] > len(self.text):
            raise InputError("it needs one ExecStart. If a drop-in has that, give what `systemctl cat` prints")
        env = self._environment()
        self._start = starts[0].decoded(r"^[-@:+!]+", lambda _: "")
        words = [new for word in self._split(self._start) for new in self._expanded(word, env)]
        launch = launch_in(words, Variables({**os.environ, **env}, self.unset))
        self.words = launch.words
        if re.search(r"\bdocker[- ]compose\b", " ".join(values_of(words[:2]))):
            raise InputError("it starts Compose. Give --from the Compose file")
        if (
            not self.kind
            and not names_engine(" ".join(values_of(self.words)))
            and not split_docker(values_of(self.words))
        ):
            raise unseen_flags(values_of(self.words)[0])
        folders = [self._specified(text).value.lstrip("-") for text in self._values("WorkingDirectory")]
        enter = ["env", "-C", os.path.expanduser(folders[-1])] if folders else []  # noqa: PTH111
        assigned = (f"{name}={value}" for name, value in (env | launch.env).items())
        self.line = (*assigned, *enter, *launch.wrapper, *values_of(launch.words))
        if self._values("ExecStartPre"):
            self.notes.append("A trial does not run the unit's ExecStartPre.")

    def _values(self, key: str) -> list[Text]:
        """Of [Service]. An empty one clears those before it."""
        section, found = "", list[Text]()
        for line in _LINE.finditer(self._whole):
            section = line[1] or section
            if section == "Service" and line[2] == key:
                written = located(line[3], line.start(3))
                found = found if line[3].strip() else []
                found += [written.decoded(_CONTINUED, lambda _: " ")] if line[3].strip() else []
        return found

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

    def _assignments(self) -> Iterator[tuple[list[Word], int, str, str]]:
        for words in map(self._split, self._values("Environment")):
            for index, word in enumerate(words):
                if match := re.fullmatch(rf"({NAME})=(.*)", word.value, re.S):
                    yield words, index, match[1], match[2]

    def _environment(self) -> dict[str, str]:
        env = {name: value for _, _, name, value in self._assignments()}
        for given in (self._specified(text).value.strip() for text in self._values("EnvironmentFile")):
            if os.access(path := Path(given.removeprefix("-")), os.R_OK):
                self.private |= read_variables(path, None)
            elif not given.startswith("-") or os.path.lexists(path):
                self.needs.append(f"its EnvironmentFile: make {path} readable, or run with sudo")
        unset = [word.value for text in self._values("UnsetEnvironment") for word in self._split(text)]
        return {name: value for name, value in (env | self.private).items() if name not in unset}

    def with_variable(self, name: str, value: str | None) -> str:
        if docker := self.command.docker:
            given = [i for i, word in enumerate(self.words) if re.match(rf"(--env=)?{name}(=|$)", word.value)]
            for at in given[-1:]:
                first = at if self.words[at].value.startswith("-") else at - 1
                return self.reread(without_words(self.text, self.words, first, at + 1)).with_variable(name, value)
            return self.text if value is None else self._with_option(docker.image, "-e", f"{name}={value}")
        found = [(words, at) for words, at, named, _ in self._assignments() if named == name]
        if value is not None and found and found[-1][0][0].end <= len(self.text):
            return with_word(self.text, found[-1][0][found[-1][1]], f"{name}={value}")
        return self._with_line(f"UnsetEnvironment={name}" if value is None else environment_line(name, value))

    def _with_line(self, line: str) -> str:
        at = self.text.rindex("\n", 0, self.text.rindex("ExecStart", 0, self._start.spans[0][0])) + 1
        return f"{self.text[:at]}{line}\n{self.text[at:]}"

    def _with_option(self, image: str, *words: str) -> str:
        return with_words_after(self.text, self.words, values_of(self.words).index(image) - 1, words)

    def with_pace_files(self) -> Written:
        unit = self
        for mount in (f"{INSTALLED}/{name}:{INSTALLED}/{name}:ro" for name in MOUNTED):
            if (docker := unit.command.docker) and mount not in docker.values("volume"):
                unit = unit.reread(unit._with_option(docker.image, "-v", mount))
        install = f"sudo mkdir -p {INSTALLED} && sudo cp -r --no-preserve=mode {' '.join(MOUNTED)} {INSTALLED}"
        return Written(unit.text, steps=[f"Install the pacing files: `{install}`"])

    def with_grace_period(self, seconds: int) -> Written:
        unit, timeouts = self, self._values("TimeoutStopSec") or self._values("TimeoutSec")
        if not timeouts or not lasts_at_least(timeouts[-1].value, seconds):
            unit = unit.reread(unit._with_setting("TimeoutStopSec", str(seconds)))
        if docker := unit.command.docker:
            if not docker.values("stop-timeout"):
                return Written(unit._with_option(docker.image, "--stop-timeout", str(seconds)))
        elif not unit._values("KillMode") or unit._values("KillMode")[-1].value.strip() == "control-group":
            return Written(unit._with_setting("KillMode", "mixed"))  # A worker exits at once on its own SIGTERM.
        return Written(unit.text)

    def _with_setting(self, key: str, value: str) -> str:
        if not (written := self._values(key)):
            return self._with_line(f"{key}={value}")
        start, end = written[-1].span_of(0, len(written[-1].value))
        if start > len(self.text):
            raise CannotChange(f"a drop-in sets {key}, which must be {value}")
        return self.text[:start] + value + self.text[end:]

    def with_layout(self, deployment: Deployment) -> Written:
        """A unit has no field for replicas, so each is a unit, behind the router's."""
        if self.command.docker or "@" in self.path.name:
            raise CannotChange("a router can't be put before a template, or a unit that starts a container")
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
        for index, _, part in Scanner(ANY_REFERENCE, public).in_words(values_of(words)):
            yield from spans_of(part, words[index].text)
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
