"""A recipe's diff, and the file that `patch` makes from it."""

import subprocess

from perwatt.deploy.read.find import definition_at, split_name
from perwatt.deploy.write.changed_file import changed_file
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from tests.deploy import files


def recipe(folder, text, settings):
    return recipe_at(files.saved(folder, text), settings)


def recipe_at(given, settings):
    line = definition_at(given).line
    study = Study(engine=Target(file=given, command=line), workload={})
    return split_name(given)[0], changed_file(study, RigFacts(engine="vllm", gpus=files.GPUS), settings)


def patch(path, diff, *options):
    subprocess.run(
        ["patch", "-p1", "--fuzz=0", *options], input=diff.encode(), cwd=path.parent, check=True, capture_output=True
    )
    return path.read_bytes().decode()
