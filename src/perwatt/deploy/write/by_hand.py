"""A recipe as a list of changes, for a file that perwatt can't change itself."""

import shlex

from perwatt.deploy.deployment import INSTALLED, Deployment
from perwatt.deploy.read.edits import GPU_VARIABLES
from perwatt.engines.command import Command
from perwatt.engines.drain import EXIT_S
from perwatt.engines.flags import same_flag
from perwatt.engines.spec import gpus_each
from perwatt.host.secrets import Redactor
from perwatt.pace.file import MOUNTED, NAME


def changes_by_hand(old: Command, deployment: Deployment, redactor: Redactor) -> list[str]:
    def shown(*words: str) -> str:
        return f"`{shlex.join(redactor.command(words))}`"

    new, steps = deployment.replicas[0], []
    added = [flag for flag in new.args if flag not in old.args]
    gone = [flag for flag in old.args if flag not in new.args and not any(same_flag(flag.name, a.name) for a in added)]
    steps += [f"Remove `--{flag.name}` from the engine's arguments." for flag in gone]
    steps += [
        f"Give the engine {shown(*flag.words)}{', in place of its present value' * (flag.name in old.flags)}."
        for flag in added
    ]
    before, after = old.variables, new.variables
    for name in before | after:
        if before.get(name) != after.get(name) and (len(deployment.replicas) == 1 or name not in GPU_VARIABLES):
            change = f"Set {shown(f'{name}={after[name]}')} in" if name in after else f"Remove `{name}` from"
            steps.append(f"{change} the engine's environment.")
    if NAME in deployment.files:
        files = " and ".join(f"`{name}`" for name in MOUNTED)
        steps.append(f"Copy or mount {files} from this folder, so that the engine finds them in {INSTALLED}.")
    if deployment.drain_s:
        steps.append(f"Allow the engine {deployment.drain_s + EXIT_S} s between SIGTERM and SIGKILL.")
    if gpus_each(new.flags) != gpus_each(old.flags):
        steps.append(f"Change the number of GPUs of each replica to {gpus_each(new.flags)}.")
    if deployment.new_count:
        steps.append(f"Run {deployment.new_count} replicas in all.")
    if (count := len(deployment.replicas)) > 1:
        steps.append(f"Run {count} replicas in place of each that you have now.")
    if deployment.router is not None:
        steps.append("Put `perwatt route` before the engine, with the settings in router.yaml and your own addresses.")
    return steps
