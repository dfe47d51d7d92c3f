import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.audit.selector import Matcher, format_matchers, one_of, parse_matchers
from perwatt.records.errors import InputError


@pytest.mark.parametrize("text", ['a="x",b!="y"', "{a='x', b != y,}", " a=x , b!=y "])
def test_matchers_may_be_typed_in_any_usual_way(text):
    assert format_matchers(parse_matchers(text)) == 'a="x",b!="y"'


@pytest.mark.parametrize("text", ['a="x"} or up{', 'a="x"[1y]', "a", '__name__=~".+"', 'a=~"("', 'a="x\n"', "é=1"])
def test_anything_but_matchers_is_refused(text):
    with pytest.raises(InputError, match="--match"):
        parse_matchers(text)


@given(st.text("ab\"\\'{},= )é", max_size=12))
def test_any_value_is_written_so_that_it_reads_back_as_one_value(value):
    assert parse_matchers(str(Matcher("pod", "=", value))) == [Matcher("pod", "=", value)]


def test_a_list_of_values_matches_only_those():
    matcher = one_of("UUID", ["GPU-1.*", "b|c"])
    assert [matcher.accepts({"UUID": value}) for value in ("GPU-1.*", "GPU-12", "b|c", "b")] == [True, False] * 2
