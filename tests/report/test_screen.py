import contextlib
import io
import shlex

from hypothesis import given
from hypothesis import strategies as st

from perwatt.records.finding import Finding
from perwatt.report.console import output
from perwatt.report.screen import Rank, Screen
from perwatt.wording.table import Table

sentences = st.lists(st.text("abc", min_size=1, max_size=12), min_size=1, max_size=90).map(" ".join)
findings = st.builds(
    Finding, code=st.just("code"), severity=st.sampled_from(["problem", "note"]), evidence=sentences, advice=sentences
)


def shown(screen):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        screen.show()
    return out.getvalue()


def crowded(found, notes, rows):
    screen = Screen()
    screen.text("Verdict: so")
    screen.table(Table("", ("", "now"), [(f"row{n}", "1") for n in range(rows)]), Rank.USEFUL)
    screen.findings(found, notes=Rank.USEFUL)
    screen.items("Notes", notes, Rank.SPARE)
    screen.next(["perwatt", "doctor"])
    return screen


@given(st.lists(findings, max_size=12), st.lists(sentences, max_size=6), st.integers(0, 40))
def test_any_answer_fits_the_screen_and_verbose_loses_nothing_and_ends_with_the_answer(found, notes, rows):
    output.verbose = False
    lines = shown(crowded(found, notes, rows)).splitlines()
    assert len(lines) <= 25 and max(map(len, lines)) <= 100
    assert (lines[0], lines[-1]) == ("Verdict: so", "Next: perwatt doctor")
    labels = [line.partition(":")[0] for line in lines if line.startswith(("problem:", "note:"))]
    problems = sum(finding.severity == "problem" for finding in found)
    assert "note" not in labels[:problems]
    output.verbose = True
    whole = shown(crowded(found, notes, rows))
    assert "Verdict: so" in whole.splitlines()[-25:]
    flat = " ".join(whole.split())
    texts = [*notes, *(text for finding in found for text in (finding.evidence, finding.advice))]
    assert all(text in flat for text in [*texts, *(f"row{n} 1" for n in range(rows))])


def test_a_long_command_can_still_be_pasted():
    words = ["cat", f"{'a' * 70}/it's here", f"{'b' * 70}/$x"]
    screen = Screen()
    screen.next(words)
    text = shown(screen)
    assert max(map(len, text.splitlines())) <= 100
    assert shlex.split(text.replace("\\\n", "")) == ["Next:", *words]


def test_a_command_in_a_sentence_is_not_broken():
    screen = Screen()
    screen.text(f"{'word ' * 17}run `perwatt tune --gpu-control` now")
    assert "`perwatt tune --gpu-control`" in shown(screen)
