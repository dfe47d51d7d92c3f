"""The recipe: a deployment as files, with one writer for each format."""

from msgspec import Struct

from perwatt.deploy.deployment import deployment_of
from perwatt.deploy.write.changed_file import changed_file
from perwatt.deploy.write.contract import contract_md
from perwatt.deploy.write.gpu_script import gpu_sh
from perwatt.deploy.write.readme import readme
from perwatt.deploy.write.serve_script import serve_sh
from perwatt.engines.address import why_not_routable
from perwatt.engines.pacing import RECIPE_FOLDER
from perwatt.host.secrets import redact
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.tune_result import TuneResult
from perwatt.wording.phrases import as_markdown


class Recipe(Struct, frozen=True):
    files: dict[str, str]
    notes: list[str]


def _problems(result: TuneResult) -> list[str]:
    """Whoever deploys the recipe may never have seen the terminal."""
    standing = [each for each in result.findings if each.severity == "problem" and not each.resolved]
    lines = [f"**{each.code}.** {as_markdown(each.evidence)} {each.advice}" for each in standing]
    lines += [
        f"**{note.code}.** {as_markdown(note.text)}" for note in result.note_details if note.importance == "warning"
    ]
    return list(map(redact, lines)) if result.best.settings else []


def recipe_of(study: Study, facts: RigFacts, result: TuneResult, unsent: Summary | None) -> Recipe:
    """`unsent` is the best trial as measured with no client sending priority."""
    best = result.best
    reply_s = longest_reply_s(result)
    deployment = deployment_of(study.engine, facts, best.settings, RECIPE_FOLDER, study.workload.values(), reply_s)
    changed = changed_file(study, facts, best.settings, reply_s)
    scripts, notes, steps = serve_sh(deployment, study.engine, changed.unset), changed.notes, changed.steps
    if deployment.router is not None and deployment.replicas and (why := why_not_routable(deployment.replicas[0])):
        del scripts["serve.sh"]
        notes = [*notes, f"recipe/ has no serve.sh: {why}. A proxy of yours before the router must do that."]
        steps = [notes[-1], *steps]
    files = {
        **changed.files,  # Ours win where the user's file has the same name. The diff is then all there is.
        **scripts,
        "gpu.sh": gpu_sh(deployment),
        "contract.md": contract_md(study, facts, best, unsent),
        "README.md": readme(deployment, steps, result.baseline.summary, best.summary, _problems(result)),
    }
    return Recipe({name: text for name, text in files.items() if text is not None}, notes)


def longest_reply_s(result: TuneResult) -> float:
    summary = result.best.summary
    return (summary.e2e_s.max if summary else None) or 0.0
