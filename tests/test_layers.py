import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src" / "perwatt"
LAYERS = [
    ["records"],
    ["host", "inputs", "pace"],
    ["net", "knobs", "hardware", "analysis"],
    ["engines", "gpu", "results"],
    ["workload", "router"],
    ["client", "sim", "wording"],
    ["deploy"],
    ["study", "doctor"],
    ["rigs", "feed"],
    ["tune", "measure"],
    ["audit", "watch"],
    ["govern"],
    ["report"],
    ["api"],
    ["cli"],
]
LAYER_OF = {folder: layer for layer, folders in enumerate(LAYERS) for folder in folders}
IMPORTED = r"^\s*(?:from|import) perwatt(?:\.| import )(\w+)"


def canonical(distribution):
    return re.sub(r"[-_.]+", "-", distribution).lower()


def test_a_folder_imports_only_from_lower_layers():
    upward = [
        f"{path.relative_to(SOURCE)} imports {imported}"
        for path in SOURCE.glob("*/**/*.py")
        for imported in re.findall(IMPORTED, path.read_text(), re.M)
        if imported != (folder := path.relative_to(SOURCE).parts[0]) and LAYER_OF[imported] >= LAYER_OF[folder]
    ]
    assert upward == []


@pytest.mark.slow
def test_the_source_imports_no_package_that_only_developers_install():
    project = tomllib.loads((SOURCE.parents[1] / "pyproject.toml").read_text())["project"]
    required = [*project["dependencies"], *project["optional-dependencies"]["ray"]]
    declared, providers = {canonical(line.partition(">")[0]) for line in required}, packages_distributions()
    modules = {
        (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).partition(".")[0]
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    outside = modules - sys.stdlib_module_names - {"perwatt"}
    assert {m for m in outside if not declared & set(map(canonical, providers[m]))} == set()
