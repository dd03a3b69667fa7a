from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from htpflow.text import Table, printable
from tests.support.builds import HOSTILE

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("a1_*\\|`[]()<>&#;!~: \n"))
@example(HOSTILE)
def test_any_name_renders_as_itself_in_a_markdown_table(name):
    tokens = MARKDOWN.parse(Table(("Node", "Cycles"), [(name, "1")]).markdown())
    *_, cell, last = (token.children for token in tokens if token.type == "inline")
    assert {child.type for child in cell} <= {"text"}
    assert ("".join(child.content for child in cell), last[0].content) == (printable(name).strip(), "1")


def test_everyday_names_need_no_escapes():
    names = ("MUL_MAT", "q4_0 x f32 -> f32", "q::*InputSlice", "/layer1/conv.weight")
    assert Table(names, []).markdown().splitlines()[0] == f"| {' | '.join(names)} |"


def test_a_name_cannot_steer_a_terminal():
    assert Table(("Node",), [("a\x1b[2J\r\n\u202e",)]).text() == "Node\na\\x1b[2J\\r\\n\\u202e"
