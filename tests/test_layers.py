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
    ["system", "pace"],
    ["knobs"],
    ["workload", "engines", "gpu", "hardware", "analysis"],
    ["catalogue"],
    ["client", "router", "report"],
    ["sim", "deploy"],
    ["captures", "study"],
    ["doctor"],
    ["rigs", "feed"],
    ["tune", "sweep"],
    ["check", "watch"],
    ["api"],
    ["cli"],
]
LAYER_OF = {folder: layer for layer, folders in enumerate(LAYERS) for folder in folders}
# The catalogue lies in knobs/, but knows the engines, which in turn read the table of knob families.
IMPORTED = r"^\s*(?:from|import) perwatt(?:\.knobs(?=\.catalogue))?(?:\.| import )(\w+)"


def folder_of(path):
    parts = path.relative_to(SOURCE).parts
    return "catalogue" if "catalogue" in parts else parts[0]


def test_a_folder_imports_only_from_lower_layers():
    upward = [
        f"{path.relative_to(SOURCE)} imports {imported}"
        for path in SOURCE.glob("*/**/*.py")
        for imported in re.findall(IMPORTED, path.read_text(), re.M)
        if imported != (folder := folder_of(path)) and LAYER_OF[imported] >= LAYER_OF[folder]
    ]
    assert upward == []


@pytest.mark.slow
def test_the_source_imports_no_package_that_only_developers_install():
    project = tomllib.loads((SOURCE.parents[1] / "pyproject.toml").read_text())["project"]
    required = [*project["dependencies"], *project["optional-dependencies"]["ray"]]
    declared, providers = {line.partition(">")[0] for line in required}, packages_distributions()
    modules = {
        (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).partition(".")[0]
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    outside = modules - sys.stdlib_module_names - {"perwatt"}
    assert {m for m in outside if not declared & {name.lower().replace("_", "-") for name in providers[m]}} == set()
