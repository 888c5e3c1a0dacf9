"""The tools of the Responses API, each as the plain function that a model is offered."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from forerun.server.conversation import Function
from forerun.server.fields import Fields, Many, Skipped, by_type
from forerun.server.wire import Json
from forerun.text.tools import Tool

BUILT_IN = (
    "web_search|file_search|code_interpreter|image_generation|mcp|computer|local_shell|shell"
    "|apply_patch|clock|program|video"
)
SEARCH = "tool_search"

_DEFAULT_NAMESPACE = "functions"
_DEFERRAL = frozenset({"defer_loading", "allowed_callers", "output_schema"})  # all are offered


class FunctionTool(Function):
    hints = Function.hints | _DEFERRAL

    type: Literal["function"]


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Fields):
    """It takes free text, which a model writes as the function's one argument."""

    hints = _DEFERRAL

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat | None = None

    def as_tool(self) -> Tool:
        about = "The tool's whole input, as text."
        if self.format and self.format.definition:
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {"input": {"type": "string", "description": about}}
        schema = {"type": "object", "properties": properties, "required": ["input"]}
        return Tool(self.name, self.description, schema)


class SearchTool(Fields):
    """With it a model asks the client for more tools."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: Json | None = None


if TYPE_CHECKING:
    Member = FunctionTool | CustomTool | Skipped
else:
    Member = by_type("function", BUILT_IN, function=FunctionTool, custom=CustomTool)


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Many[Member]


if TYPE_CHECKING:
    ResponseTool = Member | Namespace | SearchTool
else:
    ResponseTool = by_type(
        "function",
        BUILT_IN,
        function=FunctionTool,
        custom=CustomTool,
        namespace=Namespace,
        tool_search=SearchTool,
    )


class Target(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        if self.namespace in (None, _DEFAULT_NAMESPACE):
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


def offered(
    tools: Iterable[ResponseTool], within: Namespace | None = None
) -> Iterator[tuple[Target, Tool]]:
    for at, tool in enumerate(tools):
        match tool:
            case Namespace():
                yield from offered(tool.tools, tool)
            case FunctionTool() | CustomTool():
                target = Target(tool.type, tool.name, within.name if within else None)
                own = tool.as_tool()
                # What is said of a namespace goes with its first tool.
                said = [within.description if within and not at else None, own.description]
                description = "\n\n".join(filter(None, said))
                yield target, Tool(target.flat_name, description, own.parameters, own.strict)
            case SearchTool(execution="client"):
                yield Target(SEARCH, SEARCH), Tool(SEARCH, tool.description, tool.parameters)
