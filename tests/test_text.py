import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from htpflow.errors import InputError
from htpflow.text import Table, codec_of, decode, one_line, read_json
from tests.support.builds import HOSTILE

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("a1_*\\|`[]()<>&#;!~: \n"))
@example(HOSTILE)
def test_any_name_renders_as_itself_in_a_markdown_table(name):
    tokens = MARKDOWN.parse(Table(("Node", "Cycles"), [(name, "1")]).markdown())
    *_, cell, last = (token.children for token in tokens if token.type == "inline")
    assert {child.type for child in cell} <= {"text"}
    assert ("".join(child.content for child in cell), last[0].content) == (one_line(name).strip(), "1")


def test_everyday_names_need_no_escapes():
    names = ("MUL_MAT", "q4_0 x f32 -> f32", "q::*InputSlice", "/layer1/conv.weight")
    assert Table(names, []).markdown().splitlines()[0] == f"| {' | '.join(names)} |"


def test_a_name_cannot_steer_a_terminal():
    assert Table(("Node",), [("a\x1b[2J\r\n\u202e",)]).text() == "Node\na\\x1b[2J\\r\\n\\u202e"


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "ÿ", "°C", "größe", "“a”", "\xa0"])
def test_even_a_short_text_decodes_as_it_was_written(codec, word):
    for form in ("{}\n", "a.png,{}\n", '{{"{}": 1}}', "\x1b[0m{}\x1b[1m\n", "a: {}\n\x1a"):
        assert decode(form.format(word).encode(codec)) == form.format(word)


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_one_accent_far_into_a_text_decides_its_codec(codec):
    text = "x" * 300_000 + "é\n"
    assert decode(text.encode(codec)) == text


@pytest.mark.parametrize("head", [b"plain log\n", "é, é and 猫".encode()[:-1]])
def test_the_head_of_a_stream_is_utf8_if_it_can_be(head):
    assert codec_of(head) == "utf-8"


@pytest.mark.parametrize(
    ("content", "message"),
    [("[" * 100_000, "nests too deeply"), ("1" * 5000, "number too long"), (None, "No such file")],
    ids=["deep", "long", "missing"],
)
def test_unreadable_json_is_an_input_error(tmp_path, content, message):
    if content:
        (tmp_path / "a.json").write_text(content)
    with pytest.raises(InputError, match=f"^the lock.*{message}"):
        read_json(tmp_path / "a.json", "the lock")
