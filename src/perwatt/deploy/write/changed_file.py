"""The recipe's part for a study that came from a deployment file, and a new file for one that came from a command."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from perwatt.deploy.deployment import INSTALLED, Deployment, baseline_command, deployment_of
from perwatt.deploy.places import router_file
from perwatt.deploy.read.compose import ComposeService
from perwatt.deploy.read.definition import CannotChange, Definition, Written
from perwatt.deploy.read.edits import rewritten
from perwatt.deploy.read.find import definition_in, split_name
from perwatt.deploy.read.kubernetes import KubernetesContainer
from perwatt.deploy.read.safe_values import is_plain_prose, secret_parts
from perwatt.deploy.read.systemd import SystemdUnit
from perwatt.deploy.write import fresh
from perwatt.deploy.write.by_hand import changes_by_hand
from perwatt.deploy.write.diff import diff_of, masked_lines
from perwatt.deploy.write.gpu_script import GPU_UNIT, gpu_unit
from perwatt.engines.command import Command
from perwatt.host.secrets import Redactor, redact
from perwatt.inputs.variables import plain_text, read_text
from perwatt.knobs.families import REPLICAS
from perwatt.pace.file import MODULE, plugin_files
from perwatt.pace.file import NAME as PACE_FILE
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings, format_value, without
from perwatt.records.study import Study

DIFF = "changes.diff"
_OLDER_PACE_FILE = (
    f"The new {PACE_FILE} replaces one that was loaded with `--scheduler-cls`. Any other server that loads the same "
    "copy that way needs its own new recipe before it restarts."
)
_NEW: dict[str, tuple[type[Definition], Callable[[Command, str | None], fresh.Fresh]]] = {
    "compose": (ComposeService, fresh.fresh_compose),
    "kubernetes": (KubernetesContainer, fresh.fresh_kubernetes),
    "systemd": (SystemdUnit, fresh.fresh_systemd),
}


class Changed(Struct, frozen=True):
    files: dict[str, str] = {}
    steps: list[str] = []
    notes: list[str] = []  # for the result: why the recipe holds less than the whole file
    unset: set[str] = set()  # variables that the file's command uses, and that have no value here


def changed_file(study: Study, facts: RigFacts, settings: Settings, longest_reply_s: float = 0.0) -> Changed:
    if not (given := study.engine.file):
        return Changed()
    path, name = split_name(given)
    try:
        original = read_text(path)
        found = definition_in(original, path, name, study.engine.kind)
        if found.line != study.engine.command:
            raise InputError("it has changed since the study began")
    except InputError as error:
        why = str(error).removesuffix(".")
        return Changed(notes=[f"recipe/ has no changed {path.name}: {why}. serve.sh has the changes."])
    deployment = _deployment(found, study, facts, settings, longest_reply_s)
    cautions, gpu = found.cautions(deployment, facts.restart_s or 0.0), _gpu(found, deployment)
    try:
        made = _with_diff(found, deployment, original)
    except (CannotChange, InputError) as error:
        made = _by_hand(found, deployment, str(error).removesuffix("."))
    steps = [*cautions, *made.steps, *gpu.steps]
    return Changed(made.files | gpu.files, steps, [*made.notes, *cautions], found.unset)


def _by_hand(found: Definition, deployment: Deployment, why: str) -> Changed:
    secrets = Redactor(found.secrets, map(format_value, deployment.changes.values()))
    if not (steps := changes_by_hand(found.command, deployment, secrets)):
        return Changed()
    name, why = found.path.name, why if is_plain_prose(why) else "it can't hold one of the changes"  # It may quote one.
    note = f"recipe/ has no changed {name}: {secrets.text(why)}. README.md lists the changes to make."
    return Changed(steps=[*steps, f"To go back, deploy {name} as it is now. Keep a copy."], notes=[note])


class Diff(NamedTuple):
    text: str
    applies: bool  # It does not where a changed line holds a secret.
    new_text: str  # of the user's file
    secrets: dict[str, str]  # the lines that hold one
    beside: Collection[str]  # the names of the other files in it


def diff_to(
    found: Definition, deployment: Deployment, original: str, written: Written, own_lines: Collection[str] = ()
) -> Diff:
    """`own_lines` are known to hold no secret."""
    path = found.path
    if found.text != plain_text(original):
        raise CannotChange("the engine stands in a block of text within it")
    beside = {
        name: (_present(path.parent / name), text)
        for name, text in (written.files | _files_beside(found, deployment)).items()
    }
    text = original if written.text == found.text else _saved_like(original, written.text)
    secrets = _masked_lines(found, deployment, [found.text, written.text, *written.files.values()])
    secrets = {line: masked for line, masked in secrets.items() if line not in own_lines}
    return Diff(*diff_of(path.name, original, text, beside, secrets), text, secrets, beside)


def _with_diff(found: Definition, deployment: Deployment, original: str) -> Changed:
    path, written = found.path, rewritten(found, deployment)
    diff, applies, text, secrets, beside = diff_to(found, deployment, original, written)
    files = {name: body for name, body in written.files.items() if secrets.keys().isdisjoint(body.split("\n"))} | {
        DIFF: diff
    }
    notes = [f"recipe/ has no copy of {path.name}, which may hold a secret. Apply {DIFF}."] if secrets and diff else []
    if not applies:
        notes = [f"recipe/{DIFF} hides a secret on a line that changes. Make its changes to {path.name} by hand."]
    apply = f"In the folder of {path.name}, review and apply the changes: `patch -p1 < RECIPE/{DIFF}`"
    apply += ", where RECIPE is this folder. Then deploy the file as usual."
    steps = [*([apply] if applies else notes), *written.steps] if diff else []
    steps += [_OLDER_PACE_FILE] if PACE_FILE in beside and f"{MODULE}.scheduler" in original else []
    undo = f"run `patch -R -p1 < RECIPE/{DIFF}`" if applies else "undo those changes"
    steps += [f"To go back, {undo}, and deploy {path.name} again."] if diff else []
    return Changed(files | ({} if secrets else {path.name: text}), steps, notes)


def new_file(
    form: str, study: Study, facts: RigFacts, settings: Settings, longest_reply_s: float = 0.0
) -> tuple[str, list[str]]:
    """Its text, and the steps that deploy it."""
    if form not in _NEW:
        raise InputError(f'--as does not take "{form}". {did_you_mean(form, _NEW)}')
    if study.engine.file:
        raise InputError(f"This study came from {study.engine.file}. Its recipe holds the changes to that file.")
    if not (command := baseline_command(study.engine, facts)):
        raise InputError("This study measured a running server, so perwatt does not know its command.")
    reader, writer = _NEW[form]
    made = writer(command, facts.version)
    path = Path(made.name)
    found = reader(made.text, path, next(iter(reader.names(made.text, path) or {})), command.spec.kind)
    deployment = _deployment(found, study, facts, settings, longest_reply_s)
    try:
        written = rewritten(found, deployment)
    except CannotChange as error:
        raise InputError(
            f"This recipe can't be written for {form}: {error}. See recipe/README.md and serve.sh."
        ) from None
    copied = [f"Copy {name} from the recipe to beside the file." for name in _files_beside(found, deployment)]
    simulated = ["This comes from a simulated study. Measure it before you deploy it."] if facts.simulated else []
    steps = [*simulated, *made.steps, *written.steps, *(copied if reader is ComposeService else [])]
    gpu = _gpu(found, deployment, as_unit=reader is SystemdUnit)
    if others := written.files | gpu.files:  # Only systemd needs several files.
        parts = ({made.name: written.text} | others).items()
        steps.append("Save each unit under the name that stands above it.")
        return "\n".join(f"# {name}\n{text}" for name, text in parts), [*steps, *gpu.steps]
    return written.text, [*steps, *gpu.steps]


def _present(path: Path) -> str | None:
    """The text of a file that an earlier recipe put beside the user's, which the diff must start from."""
    if not path.exists():
        return None
    if redact(text := read_text(path)) != text:
        raise CannotChange(f"it would replace {path.name}, which may hold a secret")
    return text


def _masked_lines(found: Definition, deployment: Deployment, texts: list[str]) -> dict[str, str]:
    """The lines of these texts that hold a secret, each with what may be shown of it."""
    values = {*map(format_value, deployment.changes.values())}
    escaped = {re.sub(signs, r"\g<0>\g<0>", one) for one in values for signs in ("[$]", "%", "[$%]")}  # as written
    public = {*values, *escaped, *plugin_files().values()}
    public |= {router_file(deployment)} if deployment.router is not None else set()
    public |= {model} if (model := found.command.model) and not secret_parts("model", model) else set()
    redactor, masked = Redactor(found.secrets), dict[str, str]()
    for text in dict.fromkeys(texts):
        # A value that is secret in one place is hidden in every other too.
        repeats = [(span.start, span.end) for span in redactor.spans(text)]
        masked |= masked_lines(text, [*found.secret_spans(text, public), *repeats])
    return masked


def _deployment(
    found: Definition, study: Study, facts: RigFacts, settings: Settings, longest_reply_s: float
) -> Deployment:
    """From the file's own line: the rig's has the GPUs of its host in it."""
    target, facts = replace(study.engine, command=found.line, kind=found.kind), replace(facts, command=found.line)
    count = None
    if facts.replicas > 1:  # The file describes one replica, and says how many there are.
        count, settings, facts = settings.get(REPLICAS), without(settings, REPLICAS), replace(facts, replicas=1)
    deployment = deployment_of(target, facts, settings, INSTALLED, study.workload.values(), longest_reply_s)
    return replace(deployment, new_count=None if count == found.replicas else count)


def _files_beside(found: Definition, deployment: Deployment) -> dict[str, str]:
    files = {name: text for name, text in deployment.files.items() if name not in found.files}
    files |= {"router.yaml": router_file(deployment)} if deployment.router is not None else {}
    return files if found.takes_files else {}


def _gpu(found: Definition, deployment: Deployment, *, as_unit: bool = True) -> Changed:
    if not (unit := gpu_unit(deployment)):
        return Changed()
    cannot = "" if found.on_host else "This format can't set a clock or a power limit. "
    if not as_unit:
        return Changed(steps=[f"{cannot}Run the recipe's gpu.sh as root on the engine's host, at each boot."])
    install = f"sudo cp {GPU_UNIT} /etc/systemd/system/ && sudo systemctl enable --now {GPU_UNIT}"
    step = f"{cannot}On the engine's host, `sudo ./gpu.sh` sets the GPUs until a reboot, and this for good: `{install}`"
    return Changed({GPU_UNIT: unit}, [step])


def _saved_like(original: str, text: str) -> str:
    """With the byte-order mark and the line ends that the file had."""
    mark = "\ufeff" if original.startswith("\ufeff") else ""
    return mark + (text.replace("\n", "\r\n") if 2 * original.count("\r\n") > original.count("\n") else text)
