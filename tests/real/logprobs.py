import pytest

from perwatt.client.logprobs import continuations


def check_going_on_from_token_ids(server, within):
    """The fidelity gate asks for a reply's rest by its first tokens, and must get what the whole reply had there."""
    (whole,) = continuations(server, [[{"role": "user", "content": "Why is the sky blue?"}]], [5], 100)
    (rest,) = continuations(server, [whole.prompt + whole.tokens[:3]], [2], 100)
    assert (rest.tokens, len(rest.logprobs[1])) == (whole.tokens[3:], 20)
    assert rest.logprobs[1][rest.tokens[1]] == pytest.approx(max(whole.logprobs[4].values()), abs=within)
