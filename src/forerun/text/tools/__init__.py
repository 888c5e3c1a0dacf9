"""Tool calls and thinking: the prompt that offers them, their grammar, and their parser."""

from forerun.text.tools.parser import ReplyParser
from forerun.text.tools.plan import ChatPlan, Effort, plan_chat
from forerun.text.tools.reply import CallArguments, CallStart, Content, Event, Reasoning
from forerun.text.tools.tool import Tool

__all__ = [
    "CallArguments",
    "CallStart",
    "ChatPlan",
    "Content",
    "Effort",
    "Event",
    "Reasoning",
    "ReplyParser",
    "Tool",
    "plan_chat",
]
