"""The tokenizer that a GGUF's metadata describes."""

import pytest
from gguf import TokenType
from tokenizers import Tokenizer as Backend

from forerun import SamplingParams
from forerun.models.loader import open_checkpoint
from forerun.text import Tokenizer
from harness import plain_llm
from tiny_gguf import convert
from tiny_models import write_tiny

GGML = "tokenizer.ggml."
SCORES = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "▁ab": -4, "abc": -5}
PIECES = [
    ("<unk>", TokenType.UNKNOWN),
    ("<s>", TokenType.CONTROL),
    ("</s>", TokenType.CONTROL),
    *((f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)),
    *((piece, TokenType.NORMAL) for piece in SCORES),
    ("<think>", TokenType.USER_DEFINED),
]
SENTENCEPIECE = {
    "model": "llama",
    "pre": "default",
    "merges": None,
    "tokens": [piece for piece, _ in PIECES],
    "token_type": [int(kind) for _, kind in PIECES],
    "scores": [float(SCORES.get(piece, 0)) for piece, _ in PIECES],
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture
def opened(tiny, tmp_path):
    def open_with(others=None, **keys):
        model = convert(tiny)
        model.keys |= {GGML + key: value for key, value in keys.items()} | (others or {})
        return open_checkpoint(str(model.write(tmp_path / "m.gguf")))

    return open_with


def with_last(tiny, *added):
    """Keys for the tiny vocabulary, whose last tokens give way to these."""
    keys, kept = convert(tiny).keys, 320 - len(added)
    return {
        "tokens": keys[GGML + "tokens"][:kept] + [token for token, _ in added],
        "token_type": keys[GGML + "token_type"][:kept] + [int(kind) for _, kind in added],
        "merges": keys[GGML + "merges"][: -len(added)],
    }


def test_control_and_user_defined_tokens_are_one_id(opened, tiny):
    added = ("<tool call>", TokenType.USER_DEFINED), ("<|eot_id|>", TokenType.CONTROL)
    tokenizer = Tokenizer(opened(**with_last(tiny, *added)).files)
    ids = tokenizer.encode("a<tool call><|eot_id|><|im_start|>")
    assert ids[1:] == [318, 319, 1]
    assert tokenizer.decode(ids) == "a<tool call>"


def test_padding_is_no_token(opened, tiny):
    padding = [(f"[PAD{id}]", TokenType.USER_DEFINED) for id in (317, 318)]  # as old files type it
    tokenizer = Tokenizer(opened(**with_last(tiny, *padding, ("<x>", TokenType.CONTROL))).files)
    assert tokenizer.decode([317, 318]) == ""
    assert 318 not in tokenizer.encode("[PAD318]")
    assert tokenizer.encode("<x>") == [319]


def test_every_end_of_turn_is_known(opened, tiny):
    added = [(token, TokenType.CONTROL) for token in ("<|user|>", "<|x|>", "<|eot_id|>")]
    checkpoint = opened(**with_last(tiny, *added), eot_token_id=317, eos_token_id=1)
    assert checkpoint.end_of_turn_ids(Tokenizer(checkpoint.files).eos_id) == {0, 1, 2, 317, 319}


QWEN_CODER = "<|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>"
# The last tokens of a vocabulary, the roles that keys give them, and those that end a reply.
ENDINGS = [
    (QWEN_CODER, {}, "<|fim_pad|> <|repo_name|> <|file_sep|>"),
    ("<fim_pad> <reponame> <repo_name> <file_sep>", {}, "<fim_pad> <reponame>"),
    ("<a> <b> <c> <d>", {"fim_pad": "<a>", "fim_rep": "<b>", "fim_sep": "<c>"}, "<a> <b> <c>"),
    ("<a> <b> <c>", {"fim_pre": "<a>", "padding": "<b>", "eom": "<c>"}, "<c>"),
    ("<a> <|fim_pad|> <|file_sep|>", {"fim_pad": "<a>"}, "<a> <|file_sep|>"),
    ("<a> <end_of_turn> </s> [EOS]", {"eot": "<a>"}, "<a> <end_of_turn> </s> [EOS]"),
    ("<\uff5cend▁of▁sentence\uff5c> <|EOT|>", {}, "<\uff5cend▁of▁sentence\uff5c>"),
    ("<|end|> <|return|>", {}, "<|end|> <|return|>"),
    ("<|end|> <|return|> <|call|>", {}, "<|return|> <|call|>"),
    ("<|end|> <|flush|> <|calls|>", {"eos": "<|end|>"}, "<|flush|> <|calls|>"),
    ("</s> <eos> <turn|> <|tool_response>", {}, "<eos> <turn|> <|tool_response>"),
]


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.NORMAL])
@pytest.mark.parametrize(("last", "roles", "ends"), ENDINGS)
def test_a_reply_ends_where_it_does_in_llama_cpp(opened, tiny, kind, last, roles, ends):
    keys = with_last(tiny, *((token, kind) for token in last.split()))
    id_of = keys["tokens"].index
    checkpoint = opened(**keys, **{f"{role}_token_id": id_of(roles[role]) for role in roles})
    expected = {id_of(token) for token in ("<|endoftext|>", "<|im_end|>", *ends.split())}
    assert checkpoint.end_of_turn_ids(Tokenizer(checkpoint.files).eos_id) == expected


def test_ids_that_are_missing_or_out_of_range(opened, tiny):
    keys = with_last(tiny, ("<|file_sep|>", TokenType.CONTROL))
    checkpoint = opened(**keys, fim_sep_token_id=320, eos_token_id=None)
    assert checkpoint.end_of_turn_ids(None) == {0, 2, 319}
    renamed = ["<stop>" if piece == "</s>" else piece for piece, _ in PIECES]
    checkpoint = opened(**SENTENCEPIECE | {"tokens": renamed, "eos_token_id": None})
    assert checkpoint.end_of_turn_ids(None) == {2}


def test_a_file_separator_ends_a_reply_and_is_not_shown(opened, tiny):
    name = opened(**with_last(tiny, ("<|file_sep|>", TokenType.USER_DEFINED))).name
    [result] = plain_llm(name).generate("sky", SamplingParams(max_tokens=4, logit_bias={319: 100}))
    [reply] = result.outputs
    assert (list(reply.token_ids), reply.text, reply.finish_reason) == ([319], "", "stop")


@pytest.mark.parametrize(
    ("keys", "before", "after"),
    [
        ({}, [], []),
        ({"add_bos_token": True}, [0], []),
        ({"add_eos_token": True}, [], [2]),
        ({"pre": "llama-bpe"}, [0], []),
        ({"pre": "llama-bpe", "add_bos_token": False}, [], []),
    ],
)
def test_bos_and_eos_frame_only_a_plain_prompt(opened, keys, before, after):
    tokenizer = Tokenizer(opened(**keys).files)
    assert tokenizer.encode("sky") == [*before, *tokenizer.encode("sky", False), *after]
    chat = tokenizer.render_chat([{"role": "user", "content": "sky"}])
    assert tokenizer.encode(chat, False)[0] == 1


def test_an_ordinary_token_in_a_special_role_stays_text(opened, tiny):
    comma = convert(tiny).keys[GGML + "tokens"].index(",")
    tokenizer = Tokenizer(opened(bos_token_id=comma, padding_token_id=comma).files)
    assert tokenizer.decode(tokenizer.encode("a, b")) == "a, b"


def test_templates_see_the_named_tokens(opened):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "with tools",
    }
    tokenizer, chat = Tokenizer(opened(templates).files), [{"role": "user", "content": ""}]
    assert tokenizer.render_chat(chat) == "<|endoftext|><|im_end|>"
    assert tokenizer.render_chat(chat, tools=[]) == "with tools"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "IT|'|S| aB| 12345|(|x|);|\n|/"),
        ("smollm", "IT|'|S| aB| |1|2|3|4|5|(|x|);|\n|/"),
        ("llama-bpe", "IT|'S| aB| |123|45|(x|);\n|/"),
        ("glm4", "IT|'S| aB| |123|45|(x|);\n|/"),
        ("qwen2", "IT|'S| aB| |1|2|3|4|5|(x|);\n|/"),
        ("dbrx", "IT|'S| aB| |123|45|(x|);\n|/"),
        ("gpt-4o", "IT'S| a|B|'x| |123|45|(x|);\n/"),
        ("deepseek-v3", "IT|'S| aB| |123|45|(x|);\n|/|日本の|a| |123| +_"),
        ("tekken", "IT|'S| a|B| |1|2|3|4|5|(x|);\n/"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(opened, pre, words):
    backend = Backend.from_str(opened(pre=pre).files.text("tokenizer.json"))
    text = words.replace("|", "")
    spans = [span for _, span in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:stop] for start, stop in spans) == words


def test_llama3_takes_whole_words_and_qwen_composes_accents(opened, tiny):
    keys = with_last(tiny, ("zzz", TokenType.NORMAL))
    llama, qwen = (Tokenizer(opened(**keys, pre=pre).files) for pre in ("llama-bpe", "qwen2"))
    assert llama.encode("zzz", False) == [319] and len(qwen.encode("zzz")) == 3
    assert [each.decode(each.encode("e\u0301")) for each in (llama, qwen)] == ["e\u0301", "\xe9"]


@pytest.mark.parametrize(
    ("keys", "text", "pieces"),
    [
        ({}, "ab abc", "<s> ▁ab ▁a bc"),
        ({}, " cé", "<s> ▁ ▁ c <0xC3> <0xA9>"),
        ({"add_space_prefix": False, "add_bos_token": False}, "abc<think> ab", "abc <think> ▁ab"),
    ],
)
def test_sentencepiece_merges_by_score(opened, keys, text, pieces):
    tokenizer = Tokenizer(opened(**SENTENCEPIECE, **keys).files)
    ids = tokenizer.encode(text)
    assert " ".join(PIECES[id][0] for id in ids) == pieces
    assert tokenizer.decode(ids) == text


def test_gemma4_merges_in_the_stated_order_and_always_has_a_bos(opened):
    keys = {"model": "gemma4", "pre": None, "merges": ["a b", "▁ ab"], "add_bos_token": False}
    tokenizer = Tokenizer(opened(**SENTENCEPIECE | keys).files)
    ids = tokenizer.encode("abc abé")
    assert " ".join(PIECES[id][0] for id in ids) == "<s> ab c ▁ab <0xC3> <0xA9>"
    assert tokenizer.decode(ids) == "abc abé"


def test_phi3_tokens_swallow_the_space_after_them(tmp_path):
    model = convert(write_tiny("phi3", tmp_path))
    model.keys |= {GGML + key: value for key, value in SENTENCEPIECE.items()}
    tokenizer = Tokenizer(open_checkpoint(str(model.write(tmp_path / "m.gguf"))).files)
    ids = tokenizer.encode("<think>\n ab<s>\n", False)
    assert " ".join(PIECES[id][0] for id in ids) == "<think> ▁ab <s> ▁ <0x0A>"


def test_only_ordinary_tokens_must_agree_with_the_source(opened, tiny):
    source = Tokenizer(open_checkpoint(str(tiny)).files)
    added, ordinary = (
        Tokenizer(opened(**with_last(tiny, ("!x", kind))).files)
        for kind in (TokenType.CONTROL, TokenType.NORMAL)
    )
    assert added.differing_token(source) is source.differing_token(added) is None
    assert ordinary.differing_token(source) == source.differing_token(ordinary) == "!x"
