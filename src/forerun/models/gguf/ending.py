"""The tokens that end a GGUF's replies in llama.cpp. The format has room for only one eos id."""

from collections.abc import Mapping, Sequence

ROLES = ("eos", "eot", "eom")
# Markers of fill-in-the-middle. Where no key gives a role's id, one of these names does.
FIM_ROLES = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_ENDS = {
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|calls|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
}
_BEAM_MARKER = '<rfl:parameter name="'
_SOUGHT = _ENDS.union(*FIM_ROLES.values(), [_BEAM_MARKER])


def ending_ids(tokens: Sequence[str], stated: Mapping[str, int | None]) -> list[int]:
    """`stated` has each role's id, if the file gives one. A name counts whatever its type."""
    found = {token: id for id, token in enumerate(tokens) if token in _SOUGHT}
    ids = {id for id in stated.values() if id is not None}
    ids.update(found[token] for token in _ENDS & found.keys())
    for role, names in FIM_ROLES.items():
        if stated[role] is None:
            ids.update([found[name] for name in names if name in found][:1])

    ends, ordinary = {tokens[id] for id in ids}, set()
    if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
        ordinary.add("<|end|>")  # in Harmony and Solar it ends one message of several
    if ends & {"<|tool_response>", "<|plamo:eos|>"} or _BEAM_MARKER in found:
        ordinary.add("</s>")  # an HTML tag in Gemma 4, PLaMo and Beam
    if ends >= {"<eos>", "<end_of_turn>"} and found.get("</s>") not in stated.values():
        ordinary.add("</s>")  # and in Gemma 3, where llama.cpp ends a reply on it
    return sorted(id for id in ids if tokens[id] not in ordinary)
