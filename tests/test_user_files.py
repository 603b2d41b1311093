"""Text, JSON and YAML files read the same however they were saved, and bad ones are refused."""

import codecs
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from algoperf.errors import UsageError
from algoperf.suites.file_formats import read_document
from algoperf.user_files import MAX_BYTES, MAX_DEPTH, parse_json, read_json, read_text

UNICODE_ENCODERS = {
    "utf-8": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 little-endian": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user_files")

    def write(content, name="file.txt"):
        (folder / name).write_bytes(content)
        return folder / name

    return write


@pytest.mark.parametrize("encoding", UNICODE_ENCODERS)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=12))
@example(text="# coding: cp1252\n\xa0✓\xa0€")
def test_unicode_text_is_never_taken_for_another_encoding(save, encoding, text):
    path = save(UNICODE_ENCODERS[encoding](text))
    assert read_text(path, "The file", newlines=False) == text


@pytest.mark.parametrize("text", ["é", "µ\n", '{"a": "“x” … €"}', "\xa0\xa0[1]", "a" * 9000 + "ü"])
def test_windows_1252_is_read_however_short_or_odd_the_text(save, text):
    assert read_text(save(text.encode("cp1252")), "The file") == text


def test_every_line_ending_becomes_a_newline(save):
    assert read_text(save(b"a\r\nb\rc\n"), "The file") == "a\nb\nc\n"


@pytest.mark.parametrize(("comment", "encoding"), [("学習率。", "shift_jis"), ("Ťažké", "cp1250")])
def test_a_comment_in_another_encoding_does_not_spoil_a_file(save, comment, encoding):
    assert read_json(save(f"// {comment}\n[1]".encode(encoding)), "The file") == [1]


def test_a_file_over_the_limit_is_refused_by_name(save):
    with pytest.raises(UsageError, match=r"file\.txt .*limit of 1 MiB"):
        read_text(save(b" " * (MAX_BYTES + 1)), "The file")


def test_json_may_have_comments_trailing_commas_and_odd_spaces():
    text = '# one\n{\xa0"a": 1.0, // two\n"b": [1e3, /* three */],\u200b # four\n}\x1a'
    assert repr(parse_json(text, "The text")) == "{'a': 1.0, 'b': [1000.0]}"


@given(st.lists(st.text('#/*,]}[{"\\ \xa0a')))
def test_nothing_inside_a_json_string_is_taken_for_syntax(strings):
    assert parse_json(json.dumps(strings, ensure_ascii=False), "The text") == strings


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('/* a\ncomment */ {"a": True}', "line 2 column 18"),
        ('{"a": {"b": 1, "b": 2}}', "key 'b' twice"),
        ("// only a comment", "is empty"),
    ],
)
def test_a_mistake_in_json_is_named(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse_json(text, "The text")


def test_json_may_nest_up_to_the_limit():
    deepest = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert parse_json(deepest, "The text") == json.loads(deepest)
    with pytest.raises(UsageError, match="limit of 16 levels"):
        parse_json(f"[{deepest}]", "The text")


def test_yaml_converts_only_what_json_would(save):
    path = save(b"a: [1e-3, -2, true, null, 010, 0x10, 1_000, 1:30, no, 2024-01-01]", "a.yaml")
    expected = [0.001, -2, True, None, "010", "0x10", "1_000", "1:30", "no", "2024-01-01"]
    assert read_document(path, "The suite") == {"a": expected}


def test_a_yaml_key_may_override_a_merged_one_but_not_itself(save):
    text = b"a: &a {x: 1, y: 1}\nb: {<<: *a, x: 2%b}"
    assert read_document(save(text % b"", "a.yaml"), "The suite")["b"] == {"x": 2, "y": 1}
    with pytest.raises(UsageError, match="line 2 repeats 'x'"):
        read_document(save(text % b", x: 3", "a.yaml"), "The suite")


def test_yaml_merges_of_merges_do_not_multiply(save):
    levels = (f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))
    path = save(("a0: &a0 {x: 1}\n" + "".join(levels)).encode(), "a.yaml")
    assert read_document(path, "The suite") == {f"a{n}": {"x": 1} for n in range(13)}
