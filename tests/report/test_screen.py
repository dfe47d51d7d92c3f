import contextlib
import io
import shlex

from hypothesis import given
from hypothesis import strategies as st

from perwatt.records.finding import Finding
from perwatt.report.console import output
from perwatt.report.screen import Screen
from perwatt.wording.table import Table

sentences = st.lists(st.text("abc", min_size=1, max_size=12), min_size=1, max_size=90).map(" ".join)
findings = st.builds(
    Finding, code=st.just("code"), severity=st.sampled_from(["problem", "note"]), evidence=sentences, advice=sentences
)


def shown(screen):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        screen.show()
    return out.getvalue()


def crowded(found, details, rows):
    screen = Screen()
    screen.text("Verdict: so")
    screen.table(Table("", ("", "now"), [(f"row{n}", "1") for n in range(rows)]))
    screen.findings(found)
    screen.items("Details", details, detail=True)
    screen.next(["perwatt", "doctor"])
    return screen


@given(st.lists(findings, max_size=12), st.lists(sentences, max_size=6), st.integers(0, 40))
def test_a_long_answer_keeps_every_problem_and_row_and_verbose_adds_the_rest(found, details, rows):
    for output.verbose in (False, True):
        text = shown(crowded(found, details, rows))
        lines, flat = text.splitlines(), " ".join(text.split())
        assert (lines[0], lines[-1]) == ("Verdict: so", "Next: perwatt doctor") and max(map(len, lines)) <= 100
        wanted = [f"{f.evidence} {f.advice}" for f in found if output.verbose or f.severity == "problem"]
        assert all(text in flat for text in [*wanted, *(f"row{n} 1" for n in range(rows))])
        assert ("Details" in flat) == bool(output.verbose and details)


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
