"""The recipe: a deployment as files, with one writer for each format."""

from perwatt.deploy.contract import contract_md
from perwatt.deploy.deployment import deployment_of
from perwatt.deploy.gpu_script import gpu_sh
from perwatt.deploy.serve_script import serve_sh
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Trial


def recipe_of(study: Study, facts: RigFacts, best: Trial, unsent: Summary | None) -> dict[str, str | None]:
    """`unsent` is the best trial as measured with no client sending priority."""
    deployment = deployment_of(study.engine, facts, best.settings, classes=study.workload.values())
    contract = contract_md(study, facts, best, unsent)
    return serve_sh(deployment, study.engine) | {"gpu.sh": gpu_sh(deployment), "contract.md": contract}
