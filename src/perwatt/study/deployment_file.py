"""A target that a deployment file names."""

from msgspec.structs import replace

from perwatt.records.errors import InputError
from perwatt.records.study import Target


def with_command_of_file(target: Target, at: str) -> Target:
    """The file is read again each time, since a stored study holds its command without the secrets."""
    if not target.file:
        return replace(target, files={}, secrets=())
    if target.url:
        raise InputError(f"{at}A url can't go with a deployment file. Give one engine.")
    from perwatt.deploy.read.find import definition_at

    found = definition_at(target.file, target.kind)
    replicas = found.replicas if (target.replicas or 1) > 1 and target.simulate else target.replicas
    return replace(target, replicas=replicas, command=found.line, files=found.files, secrets=found.secrets)
