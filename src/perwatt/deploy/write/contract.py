"""`contract.md`: what each class of client must send for the recipe to work, and what it costs not to."""

import json
import re
import shlex
from typing import Any

from perwatt.deploy.deployment import Deployment, deployment_of
from perwatt.engines.known import spec_of
from perwatt.host.secrets import redact
from perwatt.net.http import address_of
from perwatt.pace.rule import REQUEST_FIELD
from perwatt.records.load import RequestClass
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Trial
from perwatt.wording.comparison import compare_summaries
from perwatt.wording.phrases import printable


def contract_md(study: Study, facts: RigFacts, best: Trial, without: Summary | None) -> str | None:
    """`without` is the recipe as measured with no client sending priority. None where clients need not change."""
    deployment = deployment_of(study.engine, facts, best.settings)
    fields, streams = deployment.fields, deployment.streams
    if not fields and not streams:
        return None
    lines = ["# What clients must send", "", "The recipe was measured with clients that do the following.", ""]
    if facts.simulated:
        lines += ["All figures here are simulated.", ""]
    lines += ["| Class | Must |", "|---|---|"]
    lines += [_row(name, _duty(fields.get(name), streams.get(name))) for name in study.workload]
    if fields:
        lines += ["", *_fields(deployment, study, facts)]
    if any("priority" in sent for sent in fields.values()):
        lines += ["", "## The cost of not sending it", "", *_cost(best.summary, without, study.goal or "")]
    return redact("\n".join(lines)) + "\n"


def _fields(deployment: Deployment, study: Study, facts: RigFacts) -> list[str]:
    lines, names = [], {name for sent in deployment.fields.values() for name in sent}
    silent = "A missing or misspelt field gets no error: the request is served as any other."
    if "priority" in names:
        first = "lowest" if facts.priorities["high"] < 0 else "highest"  # A flag turns SGLang's order round.
        spec = spec_of(facts.engine)
        order = f"{spec.name} serves the {first} number first, and a request without one {spec.without_priority}."
        lines += [f"{order} {silent}", ""]
        lines += ["Clients that can't be changed can go through `perwatt route --priority-below TOKENS`.", ""]
    if names - {"priority"}:
        usual = f"at {deployment.pace_s * 1000:g} ms a token, if streamed" if deployment.pace_s else "at full speed"
        lines += [f"`{REQUEST_FIELD}` is the time for each token, and 0 is full speed. {silent}", ""]
        lines += [f"A request without it runs {usual}. Any request at full speed ends the saving while it runs.", ""]
    base, model = _base_url(study.engine.url, deployment), printable(_served_name(deployment) or facts.model or "MODEL")
    for name, sent in deployment.fields.items():
        lines += [f"## Example: {_escaped(name)}", "", *_examples(study.workload[name], sent, base, model), ""]
    return lines[:-1]


def _served_name(deployment: Deployment) -> str | None:
    """The first of the names that the command gives the model."""
    flags = deployment.replicas[0].flags if deployment.replicas else {}
    names = flags.get("served-model-name") or flags.get("alias")
    return re.split("[ ,]", names)[0] if isinstance(names, str) else None


def _duty(fields: dict[str, Any] | None, streams: int | None) -> str:
    duties = [f"send `{json.dumps(fields)[1:-1]}` in the request's body"] if fields else []
    duties += [f"keep {streams} requests in flight"] if streams else []
    return " and ".join(duties) or "change nothing"


def _examples(kind: RequestClass, sent: dict[str, Any], base: str, model: str) -> list[str]:
    chat = kind.api == "chat"
    key, ask = ("messages", [{"role": "user", "content": "Hello"}]) if chat else ("prompt", "Hello")
    body = json.dumps({"model": model, key: ask, "max_tokens": 16} | sent)
    return [
        "```sh",
        f"curl {shlex.quote(base + ('/chat/completions' if chat else '/completions'))} \\",
        '  -H "Content-Type: application/json" -H "Authorization: Bearer $OPENAI_API_KEY" \\',
        f"  -d {shlex.quote(body)}",
        "```",
        "",
        "```python",
        "import os",
        "",
        "from openai import OpenAI",
        "",
        'os.environ.setdefault("OPENAI_API_KEY", "none")',
        f"client = OpenAI(base_url={json.dumps(base)})",
        f"reply = client.{'chat.' if chat else ''}completions.create(",
        f"    model={json.dumps(model)},",
        f"    {key}={json.dumps(ask)},",
        "    max_tokens=16,",
        f"    extra_body={json.dumps(sent)},",
        ")",
        "```",
    ]


def _base_url(url: str | None, deployment: Deployment) -> str:
    if url:
        address = address_of(url)
        return f"{'https' if address.secure else 'http'}://{address.headers['Host']}{address.root}/v1"
    return f"http://localhost:{deployment.port or spec_of(deployment.engine).port}/v1"


def _cost(sent: Summary | None, without: Summary | None, goal: str) -> list[str]:
    if not sent or not without:
        return ["This was not measured within the budget. Run the study again with a larger one."]
    lines = ["The same server settings, measured with the field and without it:"]
    for table in compare_summaries(sent, without, ("sent", "not sent"), goal):
        lines += ["", _row(*table.headers), "|---|--:|--:|--:|", *(_row(*row) for row in table.rows)]
    return lines


def _row(first: str, *rest: str) -> str:
    return f"| {' | '.join([_escaped(first), *rest])} |"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*<>|&\[\]])", r"\\\1", " ".join(printable(text).split()))
