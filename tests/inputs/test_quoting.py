import random
import shlex

import pytest

from perwatt.inputs.quoting import split_command
from perwatt.records.errors import InputError


def test_quoted_words_come_back_as_they_were():
    draw = random.Random(1)
    for _ in range(300):
        words = ["vllm", *("".join(draw.choices("ab '\"\\{}:#=é;", k=draw.randrange(8))) for _ in range(4))]
        words = [word for word in words if " \\ " not in word]  # A paste leaves that of a continued line.
        assert list(split_command(shlex.join(words), "here")) == words


def test_a_variable_stays_one_word_and_single_quotes_keep_it_as_written(monkeypatch):
    monkeypatch.setenv("M", 'my "model')
    monkeypatch.setenv("EMPTY", "")
    words = split_command("$ vllm $M \\\n \"${M}s\" '$M' $EMPTY", "here")
    assert words == ("vllm", 'my "model', 'my "models', "$M", "")
    assert split_command("vllm $UNSET_HERE ~/m", "here", expand=False) == ("vllm", "$UNSET_HERE", "~/m")


@pytest.mark.parametrize("text", ["vllm 'open", "vllm $UNSET_EXTRA_ARGS", "vllm | tee", "vllm $(date)"])
def test_what_only_a_shell_could_finish_is_refused(text):
    with pytest.raises(InputError, match=r"^here"):
        split_command(text, "here")
