import json
from itertools import islice

from msgspec.structs import replace

from perwatt.client.compose import Composer, Plan
from perwatt.client.server import Dialect, Scale, Server
from perwatt.records.load import Load, RequestClass
from perwatt.workload.lengths import conversations
from perwatt.workload.natural import with_natural_text


def bodies(count=20, **kind):
    """As a server would get them that counts a word as two tokens."""
    load = with_natural_text(Load(classes={"main": RequestClass(output_tokens=70, **kind)}))
    scales, server = {"main": Scale(template_tokens=10, tokens_per_word=2)}, Server(url="http://127.0.0.1:1", model="m")
    composer = Composer(Plan(server=server, load=load, dialects={"main": Dialect()}, scales=scales, origin=0))
    turns = enumerate(islice(conversations("main", load.classes["main"], 0), count))
    requests = [
        replace(request, conversation=number, turn=turn, turns=len(chat))
        for number, chat in turns
        for turn, request in enumerate(chat)
    ]
    sent = map(composer.compose, requests)
    return [json.loads(data.partition(b"\r\n\r\n")[2]) for data in sent]


def texts(**kind):
    return [body["messages"][-1]["content"] for body in bodies(**kind)]


def test_a_prompt_has_the_workloads_length_and_its_reply_may_end_by_itself():
    assert {len(text.split()) for text in texts(prompt_tokens=5010)} == {2500}
    assert {(body["max_tokens"], body.get("ignore_eos")) for body in bodies()} == {(70, None)}
    assert all("ignore_eos" in body for body in bodies(text="filler"))


def test_two_runs_ask_the_same_but_share_no_prefix():
    first, second = texts(prompt_tokens=400), texts(prompt_tokens=400)
    assert [text.split()[4:] for text in first] == [text.split()[4:] for text in second]
    assert len({tuple(text.split()[:4]) for text in first + second}) == 40
    assert len({text.partition("\n\n")[2] for text in first}) > 12


def test_a_shared_prefix_stays_whole_and_even_a_tiny_prompt_has_a_task():
    sharing = [tuple(text.split()) for text in texts(prompt_tokens=220, shared_prefix=210)]
    assert (len({words[:100] for words in sharing}), len({words[:104] for words in sharing})) == (1, 20)
    assert all(text.endswith("words.") for text in texts(prompt_tokens=12, turns=2))


def test_the_users_prompts_are_not_forced_past_their_end_either(tmp_path):
    (tmp_path / "p.txt").write_text("Say yes.\n")
    (body,) = bodies(1, prompts=str(tmp_path / "p.txt"))
    assert body["messages"][0]["content"].endswith("Say yes.")
    assert "ignore_eos" not in body
