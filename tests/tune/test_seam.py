import re
from pathlib import Path

import pytest

TUNE = Path(__file__).parents[2] / "src" / "perwatt" / "tune"


@pytest.mark.parametrize(
    ("folder", "barred"),
    [("search", "tune.proof"), ("proof", "tune.search"), ("model", "tune.search|tune.proof")],
)
def test_search_and_proof_share_only_the_model_and_make_no_sentences(folder, barred):
    sources = {path.name: path.read_text() for path in (TUNE / folder).glob("*.py")}
    assert len(sources) > 1
    assert [name for name, text in sources.items() if re.search(rf"from perwatt\.(report|{barred})", text)] == []
