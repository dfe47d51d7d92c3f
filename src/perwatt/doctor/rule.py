"""What a rule is. Each module in `rules/` lists its rules as `RULES`, and `all_rules` collects them."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Literal

from msgspec import Struct

from perwatt.doctor import rules
from perwatt.doctor.evidence import Evidence
from perwatt.records.finding import Finding, Outcome
from perwatt.records.run import Run
from perwatt.records.summary import Summary

# What one call of a rule is shown:
#   deployment  all machines joined, so that it can compare GPUs or replicas
#   server      one machine that has engine metrics or requests
#   machine     one machine, even if only its log or its command is known
Scope = Literal["deployment", "server", "machine"]


class Rule(Struct, frozen=True):
    check: Callable[[Evidence], Iterable[Outcome]]
    codes: tuple[str, ...]  # No other rule may emit these.
    scope: Scope = "deployment"
    checks_commands: bool = False  # It is also shown each further engine command of a deployment file.


def run_rule(check: Callable[[Run, Summary], Finding | None], code: str) -> Rule:
    """A rule that applies only to a run that perwatt measured."""

    def on_evidence(evidence: Evidence) -> Iterator[Outcome]:
        if evidence.run and evidence.summary and (finding := check(evidence.run, evidence.summary)):
            yield finding

    return Rule(on_evidence, (code,))


@cache
def all_rules() -> tuple[Rule, ...]:
    names = [module.name for module in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")]
    return tuple(rule for name in names for rule in importlib.import_module(name).RULES)
