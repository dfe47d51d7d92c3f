"""What holds for every rule, and for findings after a study."""

import ast
import sys
from collections import Counter
from pathlib import Path

from perwatt.doctor import rules
from perwatt.doctor.after_run import findings_after_study
from perwatt.doctor.diagnose import ORDER
from perwatt.doctor.rule import all_rules
from perwatt.records.finding import Finding


def finding(code):
    return Finding(code=code, severity="note", evidence="", advice="Do this.")


def test_no_code_belongs_to_two_rules():
    declared = Counter(code for rule in all_rules() for code in rule.codes)
    assert max(declared.values()) == 1 and set(ORDER) <= set(declared)


def test_a_module_emits_only_the_codes_that_its_rules_declare():
    all_rules()
    for path in Path(rules.__path__[0]).glob("[!_]*.py"):
        emitted = {
            node.value.value
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.keyword) and node.arg == "code" and isinstance(node.value, ast.Constant)
        }
        assert emitted <= {code for rule in sys.modules[f"{rules.__name__}.{path.stem}"].RULES for code in rule.codes}


def test_a_suggestion_goes_once_a_study_has_tried_all_of_its_knobs():
    suggesting = finding("a").suggesting("Tune these.", "gpu.*", "engine.max-num-seqs")
    assert suggesting.advice == "Do this. Tune these."
    assert suggesting.after_study(["gpu.clock"]) == suggesting
    assert suggesting.after_study(["gpu.clock", "engine.max-num-seqs"]) == finding("a")


def test_after_a_study_the_baselines_findings_are_resolved_and_a_paced_recipe_is_not_told_to_pace():
    baseline = [finding("could-pace"), finding("kv-pressure"), finding("idle-draw")]
    found = findings_after_study([finding("paced"), finding("idle-draw")], baseline, ["pace.tpot"])
    assert [(each.code, each.resolved) for each in found] == [
        ("paced", False),
        ("idle-draw", False),
        ("kv-pressure", True),
    ]
