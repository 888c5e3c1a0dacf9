"""The ways in which model families write calls, and which one a chat template uses."""

import re

from forerun.text.tools.formats.base import Format, Framed
from forerun.text.tools.formats.deepseek import OPENER as DEEPSEEK_OPENER
from forerun.text.tools.formats.deepseek import DeepSeek
from forerun.text.tools.formats.gemma import Gemma
from forerun.text.tools.formats.generic import Generic
from forerun.text.tools.formats.glm import Glm
from forerun.text.tools.formats.harmony import Harmony
from forerun.text.tools.formats.hermes import Ernie, Hermes
from forerun.text.tools.formats.lfm import Lfm
from forerun.text.tools.formats.llama import Llama
from forerun.text.tools.formats.mistral import MistralArray, MistralNamed, MistralThinking
from forerun.text.tools.formats.phi import Phi
from forerun.text.tools.formats.xml import Xml

__all__ = ["Format", "Framed", "recognise"]


def recognise(source: str, architecture: str = "") -> Format:
    """A template that takes no tools, or writes calls in an unknown way, gets the generic one."""
    # The first of LFM2's templates write no calls, so only their list of tools tells.
    if "List of tools: " in source and "<tool_call>" not in source:
        return Lfm(writes_calls="tool_calls" in source)
    if all(tag in source for tag in ("<|start|>", "<|channel|>", "<|message|>")):
        return Harmony()
    if "<|tool_call>" in source:
        return Gemma()
    if "<|/tool|>" in source:
        return Phi()
    # R1's distillations share its first template, but were not trained on its calls.
    is_early = DEEPSEEK_OPENER in source and "deepseek" in architecture
    if is_early or re.search(rf"content('\])? \+ '{DEEPSEEK_OPENER}", source):
        return DeepSeek(fenced="```json" in source)
    if not re.search(r"\btools\b", source) or "tool_calls" not in source:
        return Generic()
    if "<arg_key>" in source:
        return Glm(newline="" if "</arg_key><arg_value>" in source else "\n")
    if "[TOOL_CALLS]" in source:
        named = MistralThinking if "[THINK]" in source else MistralNamed
        return named("[CALL_ID]" in source) if "[ARGS]" in source else MistralArray()
    if all(tag in source for tag in ("<tool_call>", "<function=", "<parameter=")):
        return Xml(after_thought=_breaks_after("</think>", source))
    if "<tool_call>" in source and "<function=" not in source:
        return Ernie() if "<response>" in source else Hermes()
    if "<|start_header_id|>" in source and re.search(r'"parameters\\?": ', source):
        return Llama()
    return Generic()


def _breaks_after(tag: str, source: str) -> str:
    """The most line breaks that a template writes after `tag`, plainly or as escapes."""
    runs = re.findall(f"{tag}(\n*)", source.replace(r"\n", "\n"))
    return str(max(runs, default=""))
