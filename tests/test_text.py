import json
import random
import re
import time
from pathlib import Path
from typing import Any

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from forerun import SamplingParams
from forerun.errors import ModelError, PromptError
from forerun.models.source import locate
from forerun.text import StopStrings, TextStream, Tokenizer
from harness import plain_llm
from tiny_models import (
    CHATML,
    CORPUS,
    EOS_ID,
    SPECIAL_TOKENS,
    write_tiny_llama,
    write_tiny_tokenizer,
)

TEXTS = [
    "",
    " ",
    "The sky is blue.",
    "  two  spaces,\ttabs\n\nand 12 digits ",
    "naïve 🙂👩‍👩‍👧 𠮷野家 \ufffd \x00\x7f\xa0\xad",
]
USER = {"role": "user", "content": "Why is the sky blue? 🙂"}
CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    USER,
    {"role": "assistant", "content": "Air scatters <blue> light."},
    {"role": "user", "content": "And at dusk?"},
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "a < b & 'c'"}}]

# Every part of the dialect that published templates lean on.
DEMANDING = """\
{{- bos_token }}
{% set state = namespace(turns=0) %}
{% if strftime_now is defined %}Century {{ strftime_now('%Y')[:2] }}{% endif %}
{% if tools is not none %}
    {{ tools | tojson }} {{ tools[0] | tojson(indent=2) }}
{% endif %}
{% for turn in messages %}
    {% if turn.role == 'system' %}{% continue %}{% endif %}
    {% if (turn.role == 'user') != (state.turns is even) %}
        {{ raise_exception('Roles must\nalternate') }}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if turn.role == 'assistant' %}
        {% generation %}{{ loop.index }} {{ turn.content | trim + eos_token }}{% endgeneration %}
    {% else %}
        [{{ turn['content'].strip() }}]
    {% endif %}
    {% if state.turns == limit %}{% break %}{% endif %}
{% endfor %}
{% if add_generation_prompt %}Reply:{% endif %}
"""


def write_sentencepiece_tokenizer(folder: Path) -> Path:
    """In the manner of Llama 2: a BOS, a space before the text, and bytes for rare characters."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=360, special_tokens=reserved, show_progress=False)
    trained.train_from_iterator([CORPUS], trainer)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]

    backend = tokenizers.Tokenizer(models.BPE(trained.get_vocab(), merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    return folder


@pytest.fixture(params=[write_tiny_tokenizer, write_sentencepiece_tokenizer])
def either(request: pytest.FixtureRequest, tmp_path: Path) -> Path:
    return request.param(tmp_path)


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_tiny_tokenizer(tmp_path)


def load(folder: Path) -> Tokenizer:
    return Tokenizer(locate(str(folder), None))


def configure(folder: Path, **changes: Any) -> None:
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_template(folder: Path, template: str) -> Tokenizer:
    (folder / "chat_template.jinja").write_text(template)
    return load(folder)


def assert_same_chat(folder: Path, **options: Any) -> None:
    options = {"add_generation_prompt": True, **options}
    oracle = AutoTokenizer.from_pretrained(folder)
    expected = oracle.apply_chat_template(CONVERSATION, return_dict=False, **options)
    tokenizer = load(folder)
    assert tokenizer.encode(tokenizer.render_chat(CONVERSATION, **options), False) == expected


def test_ids_and_text_match_transformers(either: Path) -> None:
    tokenizer, oracle = load(either), AutoTokenizer.from_pretrained(either)
    assert (tokenizer.size, tokenizer.eos_id) == (len(oracle), oracle.eos_token_id)
    for text in [*TEXTS, f"one{oracle.eos_token} two"]:
        for special in True, False:
            ids = oracle.encode(text, add_special_tokens=special)
            assert tokenizer.encode(text, add_special_tokens=special) == ids
            assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True)


def test_saved_truncation_and_padding_are_off(folder: Path) -> None:
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = backend.encode(CORPUS).ids
    backend.enable_truncation(4)
    backend.enable_padding(length=1000)
    backend.save(str(folder / "tokenizer.json"))
    assert load(folder).encode(CORPUS) == expected


def test_the_older_layout_of_special_tokens(folder: Path) -> None:
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "he"}}')
    tokenizer, oracle = load(folder), AutoTokenizer.from_pretrained(folder)
    assert tokenizer.eos_id == oracle.eos_token_id != EOS_ID
    assert tokenizer.encode(CORPUS) == oracle.encode(CORPUS)


def declared(content: str, **flags: bool) -> dict[str, Any]:
    plain = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
    return {"content": content, **plain, **flags}


def numbered(*tokens: dict[str, Any]) -> dict[str, Any]:
    """From id 360, the first free one of the SentencePiece tokenizer."""
    return {"added_tokens_decoder": {str(id): each for id, each in enumerate(tokens, 360)}}


DECLARATIONS: dict[str, dict[str, Any]] = {
    "plain and special": numbered(declared("<a>"), declared("<b>", special=True)),
    "stripping": numbered(declared("<a>", lstrip=True), declared("<b>", rstrip=True)),
    "whole words": numbered(declared("<a>"), declared("he", single_word=True)),
    "normalized": numbered(declared("<a>", normalized=True), declared("<b>")),
    "flags left out": numbered({"content": "<a>"}, {"content": "<b>", "special": True}),
    "out of order, with gaps": {
        "added_tokens_decoder": {"1000": declared("<a>"), "400": declared("<b>")}
    },
    "other flags than tokenizer.json": numbered(declared("<a>"), declared("</s>", rstrip=True)),
    "special by its role": numbered(declared("<b>"), declared("<a>")) | {"eos_token": "<a>"},
    "listed but not special": numbered(declared("<a>")) | {"additional_special_tokens": ["<a>"]},
    "roles alone": {"image_token": "<c>", "pad_token": "<a>", "unk_token": "<b>"},
    "a role with flags": {"pad_token": {"__type": "AddedToken", **declared("<a>", lstrip=True)}},
    "additional": {"additional_special_tokens": ["<b>", "<a>"], "extra_special_tokens": {}},
    "extra": {"extra_special_tokens": ["<a>"], "additional_special_tokens": ["<b>"]},
    "extra by name": {"extra_special_tokens": {"x": "<b>"}, "additional_special_tokens": ["<a>"]},
    "older files": {
        "added_tokens.json": {"<b>": 361, "<a>": 360},
        "special_tokens_map.json": {"pad_token": "<b>", "additional_special_tokens": ["<c>"]},
    },
    "older files give way": numbered(declared("<a>"))
    | {"added_tokens.json": {"<b>": 361}, "special_tokens_map.json": {"pad_token": "<c>"}},
}


def declare(folder: Path, changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if key.endswith(".json"):
            (folder / key).write_text(json.dumps(value))
        else:
            configure(folder, **{key: value})


@pytest.mark.parametrize("case", DECLARATIONS)
def test_tokens_declared_outside_tokenizer_json(either: Path, case: str) -> None:
    backend = tokenizers.Tokenizer.from_file(str(either / "tokenizer.json"))
    backend.normalizer = normalizers.Lowercase()
    backend.save(str(either / "tokenizer.json"))
    declare(either, DECLARATIONS[case])
    tokenizer, oracle = load(either), AutoTokenizer.from_pretrained(either)
    assert len(tokenizer.encode("<a>", False)) == 1
    assert (tokenizer.size, tokenizer.eos_id) == (len(oracle), oracle.eos_token_id)
    for text in ("the <a> he <b> sky</s> <c>", "<A><B> <a><b>", "<b>  <a>"):
        ids = oracle.encode(text)
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True)


def test_qwen3_base_declares_its_thinking_tags_in_the_config(folder: Path) -> None:
    tokens = [declared(each, special=True) for each in SPECIAL_TOKENS]
    decoder = dict(enumerate(tokens)) | {320: declared("<think>"), 321: declared("</think>")}
    configure(folder, tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=decoder)
    tokenizer, text = load(folder), "<|im_start|><think>sky</think>"
    ids = tokenizer.encode(text)
    assert ids == AutoTokenizer.from_pretrained(folder).encode(text)
    assert (ids[1], ids[-1], tokenizer.decode(ids)) == (320, 321, "<think>sky</think>")


def test_a_token_that_misses_its_declared_id_gets_a_notice(
    folder: Path, caplog: pytest.LogCaptureFixture
) -> None:
    configure(folder, added_tokens_decoder={"320": declared("<a>")})
    assert load(folder).encode("<a>") == [320] and not caplog.messages
    configure(folder, added_tokens_decoder={"320": declared("<a>"), "325": declared("<b>")})
    assert load(folder).encode("<a><b>") == [320, 321]
    assert caplog.messages == [
        f"{folder}: the token '<b>' is declared with id 325 and gets 321, as in transformers"
    ]


def test_a_declared_token_needs_a_row_in_the_model(tmp_path: Path) -> None:
    folder = write_tiny_llama(tmp_path, vocab_size=321)
    configure(folder, added_tokens_decoder={"320": declared("<a>"), "321": declared("<b>")})
    llm, params = plain_llm(folder), SamplingParams(max_tokens=1)
    assert list(llm.generate("<a>", params)[0].prompt_token_ids) == [320]
    with pytest.raises(PromptError, match="token id 321 is outside the vocabulary of 321"):
        llm.generate("<b>", params)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"added_tokens_decoder": ["<a>"]}, "added_tokens_decoder has ['<a>'], not a table"),
        ({"added_tokens_decoder": {"x": declared("<a>")}}, "has 'x', not a token id"),
        ({"added_tokens_decoder": {"320": {}}}, "has {}, not a token"),
        (numbered({"content": "<a>", "lstrip": "yes"}), "'lstrip': 'yes'}, not a token"),
        (numbered({"content": "\udc80"}), "not a token"),
        ({"extra_special_tokens": [3]}, "extra_special_tokens has 3, not a token"),
        ({"added_tokens.json": {"<a>": None}}, "added_tokens.json has None, not a token id"),
    ],
)
def test_a_malformed_declaration_is_named(
    folder: Path, changes: dict[str, Any], reason: str
) -> None:
    declare(folder, changes)
    with pytest.raises(ModelError, match=re.escape(reason)):
        load(folder)


def test_no_token_covers_more_than_the_bound(folder: Path) -> None:
    tokenizer = load(folder)
    text = "<|endoftext|>" * 9
    assert len(tokenizer.encode(text)) * tokenizer.longest_token_chars >= len(text)


def test_a_lone_surrogate_is_refused(folder: Path) -> None:
    with pytest.raises(PromptError, match="character 2"):
        load(folder).encode("ab\udc80")


@pytest.mark.parametrize("merge", ["b b", "aa aa", ["aa", "aa"], "a a a", ""])
def test_a_merge_that_joins_no_tokens_is_named(folder: Path, merge) -> None:
    model = {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": [merge]}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    spelled = merge if isinstance(merge, str) else " ".join(merge)
    with pytest.raises(ModelError, match=f"has '{spelled}', which joins no tokens"):
        load(folder)


def test_a_broken_or_missing_tokenizer_is_named(folder: Path) -> None:
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match=r"cannot read tokenizer\.json"):
        load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        load(folder)


@pytest.mark.parametrize(
    "options", [{}, {"add_generation_prompt": False}, {"tools": TOOLS}, {"limit": 2}]
)
def test_the_template_dialect_matches_transformers(either: Path, options: dict[str, Any]) -> None:
    with_template(either, DEMANDING)
    assert_same_chat(either, **options)


@pytest.mark.parametrize(("in_file", "in_config"), [(True, False), (False, True), (True, True)])
def test_where_the_template_is_kept(folder: Path, in_file: bool, in_config: bool) -> None:
    if not in_file:
        (folder / "chat_template.jinja").unlink()
    if in_config:
        configure(folder, chat_template=DEMANDING)
    assert_same_chat(folder)


@pytest.mark.parametrize("as_files", [False, True])
def test_named_templates(folder: Path, as_files: bool) -> None:
    oracle = AutoTokenizer.from_pretrained(folder)
    oracle.chat_template = {"tool_use": DEMANDING, "default": CHATML}
    (folder / "chat_template.jinja").unlink()
    oracle.save_pretrained(folder, save_jinja_files=as_files)
    assert_same_chat(folder)
    assert_same_chat(folder, tools=TOOLS)


@pytest.mark.parametrize(("template", "cause"), [(None, "has no"), ("{% if", "cannot read the")])
def test_a_missing_or_broken_template_stops_chat_alone(
    folder: Path, template: str | None, cause: str
) -> None:
    (folder / "chat_template.jinja").unlink()
    configure(folder, chat_template=template)
    tokenizer = load(folder)
    assert tokenizer.decode(tokenizer.encode("blue")) == "blue"
    with pytest.raises(ModelError, match=f"{cause} chat template"):
        tokenizer.render_chat([USER])


def test_a_template_can_reject_a_conversation(folder: Path) -> None:
    with pytest.raises(PromptError, match="Roles must alternate"):
        with_template(folder, DEMANDING).render_chat([USER, USER])


@pytest.mark.parametrize("template", ["{{ messages.__class__.__name__ }}", "{{ messages.pop() }}"])
def test_templates_run_in_a_sandbox(folder: Path, template: str) -> None:
    with pytest.raises(PromptError, match="unsafe"):
        with_template(folder, template).render_chat([USER])


def test_openai_message_shapes(folder: Path) -> None:
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts, "name": None},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
    ]
    assert json.loads(with_template(folder, "{{ messages | tojson }}").render_chat(messages)) == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]},
    ]
    aware = with_template(folder, "{{ messages[0].role == 'developer' }}")
    assert aware.render_chat(messages) == "True"


@pytest.mark.parametrize(
    ("messages", "named"),
    [
        ([], "at least one"),
        ("hello", "must be a list"),
        (USER, "must be a list"),
        ([USER, "hello"], r"messages\[1\] must be an object"),
        ([USER, {"content": "hello"}], r"messages\[1\] needs a role"),
        (
            [{"role": "User", "content": "hello"}],
            r"messages\[0\] has the role 'User'; write 'user'",
        ),
        ([{"role": "user"}], r"messages\[0\] needs content"),
        ([{"role": "user", "content": 3}], r"messages\[0\] needs content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], r"messages\[0\]\.content\[0\]"),
    ],
)
def test_a_malformed_message_is_named(folder: Path, messages: Any, named: str) -> None:
    with pytest.raises(PromptError, match=named):
        load(folder).render_chat(messages)


def pieces(stream: TextStream, ids: list[int]) -> list[str]:
    return [*map(stream.push, ids), stream.finish()]


def spelled(tokenizer: Tokenizer, text: str) -> list[int]:
    """One token for each character."""
    return [token for character in text for token in tokenizer.encode(character)]


def test_a_reply_continues_its_prompt_at_any_cut(either: Path) -> None:
    tokenizer, oracle = load(either), AutoTokenizer.from_pretrained(either)
    ids = tokenizer.encode("The sky is  blue,\nand 12 more")
    for cut in range(len(ids)):
        reply = "".join(pieces(TextStream(tokenizer, ids[:cut]), ids[cut:]))
        prompt = oracle.decode(ids[:cut], skip_special_tokens=True)
        assert prompt + reply == "The sky is  blue,\nand 12 more"


def test_split_characters_are_held_until_whole(either: Path) -> None:
    tokenizer = load(either)
    text = "a🙂𠮷é👩‍👧"
    ids = tokenizer.encode(text)
    for length in range(len(ids) + 1):
        *released, rest = pieces(TextStream(tokenizer, []), ids[:length])
        assert text.startswith("".join(released))
        assert rest in ("", "\ufffd")
        assert "".join(released) + rest == tokenizer.decode(ids[:length])
    assert "".join(released) == text


def test_random_ids_stream_as_the_library_decodes_them(folder: Path) -> None:
    tokenizer = load(folder)
    oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(tokenizer.size + 20), k=24)  # with special and unknown ids
        stream = TextStream(tokenizer, ids[:4])
        assert "".join(pieces(stream, ids[4:])) == oracle.decode(ids[4:])


def test_a_prompt_that_ends_inside_a_character(either: Path) -> None:
    tokenizer = load(either)
    prompt = tokenizer.encode("a🙂")[:-1]
    reply = tokenizer.encode("blue sky", add_special_tokens=False)
    assert "".join(pieces(TextStream(tokenizer, prompt), reply)).strip() == "blue sky"


def test_only_a_possible_stop_is_held(folder: Path) -> None:
    tokenizer = load(folder)
    stream = TextStream(tokenizer, [], StopStrings(["aab", ""]))
    released = pieces(stream, spelled(tokenizer, "xaaacaa"))
    assert released == ["x", "", "", "a", "aac", "", "", "aa"]
    assert stream.stopped_by is None


def test_stop_strings_against_a_search_of_the_whole_text(folder: Path) -> None:
    tokenizer = load(folder)
    rng = random.Random(0)
    words = [" the", " t", "he", "t", "h", "e", " "]
    for _ in range(500):
        ids = tokenizer.encode("".join(rng.choices(words, k=12)))
        stop = tuple("".join(rng.choices("the ", k=rng.randint(1, 4))) for _ in range(3))
        min_tokens = rng.randrange(5)
        stream = TextStream(tokenizer, [], StopStrings(stop))
        released, text, matches = "", "", []
        for count, token in enumerate(ids):
            released += stream.push(token, may_stop=count >= min_tokens)
            seen, text = len(text), tokenizer.decode(ids[: count + 1])
            matches = [
                (start, string)
                for string in stop
                for start in range(len(text))
                if count >= min_tokens and text.startswith(string, start)
                if start + len(string) > seen
            ]
            if matches:
                break
        cut, string = min(matches, default=(len(text), None))
        assert (released + stream.finish(), stream.stopped_by) == (text[:cut], string)


def test_the_cost_of_a_token_does_not_grow(folder: Path) -> None:
    """Unfinished characters and special tokens are what make a windowed decoder quadratic."""
    tokenizer = load(folder)
    stream = TextStream(tokenizer, [], StopStrings(["\ufffd\ufffdx"]))
    ids = [tokenizer.encode("🙂")[0], EOS_ID] * 200
    seconds = []
    for _ in range(100):
        start = time.thread_time()
        for token in ids:
            stream.push(token)
        seconds.append(time.thread_time() - start)
    assert min(seconds[-10:]) < 5 * min(seconds[:10])


def test_each_threads_cache_of_words_is_small(
    folder: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    sizes = []
    monkeypatch.setattr(tokenizers.models.BPE, "_resize_cache", lambda _, size: sizes.append(size))
    load(folder)
    assert sizes == [256]
