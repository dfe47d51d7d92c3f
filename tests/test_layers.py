import re
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src" / "perwatt"
LAYERS = [
    ["records"],
    ["workload", "engines", "gpu", "hardware", "analysis"],
    ["client", "router", "report"],
    ["sim", "doctor"],
    ["rigs", "feed"],
    ["tune"],
    ["cli"],
]
LAYER_OF = {folder: layer for layer, folders in enumerate(LAYERS) for folder in folders}


def test_a_folder_imports_only_from_lower_layers():
    upward = [
        f"{path.relative_to(SOURCE)} imports {imported}"
        for path in SOURCE.glob("*/**/*.py")
        for imported in re.findall(r"^\s*(?:from|import) perwatt(?:\.| import )(\w+)", path.read_text(), re.M)
        if imported != (folder := path.relative_to(SOURCE).parts[0]) and LAYER_OF[imported] >= LAYER_OF[folder]
    ]
    assert upward == []
