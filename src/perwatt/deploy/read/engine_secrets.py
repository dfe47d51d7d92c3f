"""The secrets that a user's file gives its engine."""

import re
from collections.abc import Collection, Mapping

from perwatt.deploy.read.command_scan import Scanner
from perwatt.deploy.read.safe_values import secret_parts
from perwatt.engines.command import Command
from perwatt.engines.pacing import RECIPE_FOLDER
from perwatt.host.command_secrets import arguments_of, variable_for
from perwatt.records.secret import Secret


def secrets_of_engine(command: Command, private: Mapping[str, str], unset: Collection[str]) -> tuple[Secret, ...]:
    """`private` are the variables from env files and Secrets, which are secret whatever they hold."""
    model = command.model or ""
    public = set() if secret_parts("model", model) else {model}
    references = [RECIPE_FOLDER, *(f"${{{name}}}" for name in unset if name.isupper())]
    scanner, found = Scanner(re.compile("|".join(map(re.escape, references))), public), list[Secret]()
    names = {value: name for name, value in private.items()}
    words, arguments = [], []
    for word, argument in zip(command.line, arguments_of(command.line), strict=True):
        place, value = argument.place, argument.value
        if argument.is_variable:
            parts = scanner.in_value(place, value)
            found += [Secret(variable_for(place), part, place) for part in parts]
            if value and (place in private or (value in names and not _is_setting(value, public))):
                found.append(Secret(variable_for(place), value, place, anywhere=parts == [value]))
        elif value in names and not _is_setting(value, public):
            found.append(Secret(names[value], value, place, anywhere=False))
        words.append(f"{place}=0" if argument.is_variable and word[0] != "-" else word)
        arguments.append(argument)
    for index, name, text in scanner.in_words(words):
        if not arguments[index].is_variable:
            found.append(Secret(variable_for(name), text, arguments[index].place))
    # Results list the flags under their long names, with those of a `--config` file.
    for flag, value in command.flags.items():
        if isinstance(value, str):
            place = f"--{flag}"
            found += [Secret(variable_for(place), part, place) for part in scanner.in_value(flag, value)]
            if value in names and not _is_setting(value, public):
                found.append(Secret(names[value], value, place, anywhere=False))
    return tuple(dict.fromkeys(found))


def _is_setting(value: str, public: Collection[str]) -> bool:
    """The model, a number or a switch. The results must say with which of these the engine ran."""
    return value in public or (not secret_parts("", value) and "/" not in value)
