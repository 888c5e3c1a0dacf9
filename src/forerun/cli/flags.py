"""The flags that stand for the fields of `EngineConfig` and `SamplingParams`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from forerun.cli import jsontext
from forerun.config import EngineConfig, SamplingParams
from forerun.config.defaults import Defaults
from forerun.config.foreign.translation import as_flag
from forerun.errors import OptionError

System = Annotated[
    str | None, typer.Option("--system", metavar="TEXT", help="A system message to start with.")
]
AsJson = Annotated[
    bool,
    typer.Option("--json", help="Print each result as a line of JSON. Logprobs imply this."),
]
ShowDrafts = Annotated[
    bool, typer.Option("--show-drafts", help="Colour each token by the drafter that foresaw it.")
]
Thinking = Annotated[
    bool | None,
    typer.Option(
        "--thinking/--no-thinking", help="Whether the model thinks first. [default: the model's]"
    ),
]
_Draft = Annotated[
    str | None,
    typer.Option(
        "--draft",
        metavar="MODEL",
        help="A draft head, a small model with the same tokenizer, or auto for a head that is "
        "published beside the model.",
    ),
]

_THREADS = "CPU threads. [default: the fast cores]"
_REVISION = "A branch, tag or commit of the model."

# For commands that take only some of the engine's options.
Threads = Annotated[int | None, typer.Option(metavar="N", help=_THREADS)]
Revision = Annotated[str | None, typer.Option(metavar="REF", help=_REVISION)]


class Flag(NamedTuple):
    """How a field is typed on the command line. Its limits and default stay with the field."""

    type: Any
    metavar: str | None
    help: str


FLAGS: dict[type, dict[str, Flag]] = {
    SamplingParams: {
        "n": Flag(int, "N", "Choices to generate for each prompt."),
        "temperature": Flag(float, "X", "0 is greedy. [default: the model's]"),
        "top_p": Flag(float, "X", "Keep this much of the probability. [default: the model's]"),
        "top_k": Flag(int, "N", "Keep the N likeliest tokens; 0 keeps all. [default: the model's]"),
        "min_p": Flag(
            float, "X", "Drop tokens under X times the likeliest. [default: the model's]"
        ),
        "seed": Flag(int, "N", "The same seed gives the same text. [default: random]"),
        "max_tokens": Flag(int, "N", "Stop after N tokens. [default: the end of the context]"),
        "min_tokens": Flag(int, "N", "Do not stop before N tokens."),
        "stop": Flag(list[str], "TEXT", "Stop at this text. May be repeated."),
        "stop_token_ids": Flag(list[int], "ID", "Stop at this token. May be repeated."),
        "include_stop_str_in_output": Flag(bool, None, "Keep the text that stopped the reply."),
        "skip_special_tokens": Flag(bool, None, "Leave special tokens out of the text."),
        "thinking_token_budget": Flag(int, "N", "End the model's thought after N tokens."),
        "repetition_detection": Flag(
            str, "JSON", 'Stop at a loop: {"max_pattern_size": 8, "min_count": 4}.'
        ),
        "ignore_eos": Flag(bool, None, "Go on past the model's end-of-turn token."),
        "repetition_penalty": Flag(
            float, "X", "Above 1 discourages repeats. [default: the model's]"
        ),
        "presence_penalty": Flag(float, "X", "Subtract X from tokens already generated."),
        "frequency_penalty": Flag(float, "X", "Subtract X for each time a token was generated."),
        "logit_bias": Flag(str, "JSON", 'Add to the logits of tokens: {"42": -100}.'),
        "logprobs": Flag(int, "N", "Give the logprobs of each token and of the N likeliest."),
        "logprob_token_ids": Flag(list[int], "ID", "Score these instead. May be repeated."),
        "prompt_logprobs": Flag(int, "N", "The same for the prompt's tokens."),
        "structured_outputs": Flag(str, "JSON", 'The shape of the reply: {"regex": "[0-9]+"}.'),
        "cache_salt": Flag(str, "TEXT", "Share cached prefixes only between equal salts."),
        "prediction": Flag(str, "TEXT", "Text that the reply should resemble, to draft from."),
        "speculate": Flag(bool, None, "Use drafts. They change the speed, never the reply."),
    },
    EngineConfig: {
        "model": Flag(str, "MODEL", "A Hugging Face name, a folder, a GGUF or repo:QUANT."),
        "quantization": Flag(str, "int8|int4", "The weights' format. [default: the checkpoint's]"),
        "speculative_config": Flag(str, "JSON", 'How to draft. {"method": "naive"} is off.'),
        "device": Flag(str, "NAME", "cpu, cuda, xpu, mps, npu or torch:NAME. auto is cpu."),
        "threads": Flag(int, "N", _THREADS),
        "max_model_len": Flag(int, "N", "Tokens in a prompt and its reply. [default: the model's]"),
        "max_num_seqs": Flag(int, "N", "The most choices that run at once."),
        "max_num_batched_tokens": Flag(int, "N", "The most tokens in one pass."),
        "kv_cache_tokens": Flag(int, "N", "The most tokens that the KV cache holds."),
        "gpu_memory_utilization": Flag(float, "X", "The share of a GPU that the cache may fill."),
        "kv_cache_dtype": Flag(str, "auto|float16|float32|int8", "The KV cache's format."),
        "enable_prefix_caching": Flag(bool, None, "Reuse the work on prompts that start alike."),
        "prefix_cache_dir": Flag(str, "FOLDER", "Keep that work here, to survive a restart."),
        "prefix_cache_gb": Flag(float, "X", "The most gigabytes that this folder holds."),
        "weight_cache": Flag(bool, None, "Keep packed weights for the next start. [default: on]"),
        "weight_cache_dir": Flag(str, "FOLDER", "Where. [default: ~/.cache/forerun/weights]"),
        "weight_cache_gb": Flag(float, "X", "The most gigabytes of them. [default: 64]"),
        "special_tokens_in_messages": Flag(
            bool, None, "Read special tokens in users' and tools' text, which lets it forge a turn."
        ),
        "lora": Flag(list[str], "ADAPTER", "A LoRA adapter to merge: a folder or a hub name."),
        "revision": Flag(str, "REF", _REVISION),
        "hf_overrides": Flag(str, "JSON", "Changes to the model's config.json."),
    },
}


def expand(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` a flag for each field of its `EngineConfig` and `SamplingParams` parameters.

    The command receives them built, so a bad option is refused before any model loads. Its
    `Defaults` come from other engines' flags, by way of the context. A field that it has a
    parameter for is left to it.
    """
    parameters = inspect.signature(command).parameters.values()
    groups = {p.name: p.annotation for p in parameters if p.annotation in FLAGS}

    own = {p.name for p in parameters}

    @functools.wraps(command)
    def call(context: typer.Context, **values: Any) -> None:
        for name, group in groups.items():
            fields = [it for it in FLAGS[group].items() if it[0] not in own]
            given = {key: _read(key, flag, values.pop(key)) for key, flag in fields}
            if group is EngineConfig:
                given["speculative_config"] = _with_draft(
                    given["speculative_config"], values.pop("draft")
                )
            values[name] = group(**given)
        command(defaults=context.obj or Defaults(), **values)

    expanded = [
        p.replace(name="context", annotation=typer.Context) if p.annotation is Defaults else p
        for p in (p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name not in groups)
    ]
    for group in groups.values():
        expanded += [
            _parameter(f, FLAGS[group][f.name])
            for f in dataclasses.fields(group)
            if f.name not in own
        ]
    if EngineConfig in groups.values():
        expanded.append(
            inspect.Parameter(
                "draft", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_Draft
            )
        )
    expanded.sort(key=lambda p: p.default is not p.empty)  # MODEL is the first argument
    call.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in expanded}
    return call


def reword(error: OptionError) -> str:
    """The error's message, starting with the flag where it started with the field."""
    message = str(error)
    name = message.partition(" ")[0].removesuffix(":")
    if name != "model" and any(name in group for group in FLAGS.values()):
        return as_flag(name) + message.removeprefix(name)
    return message


def _with_draft(config: Any, draft: str | None) -> Any:
    if draft is None or not isinstance(config, dict | None):
        return config
    if config and config.get("model") not in (None, draft):
        raise OptionError("--draft and --speculative-config name different models; give one")
    return (config or {}) | {"model": draft}


def _parameter(field: dataclasses.Field[Any], flag: Flag) -> inspect.Parameter:
    parameter = inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY)
    if field.default is dataclasses.MISSING:
        argument = typer.Argument(metavar=flag.metavar, help=flag.help)
        return parameter.replace(annotation=Annotated[flag.type, argument])
    spelling = as_flag(field.name)
    if flag.type is bool:
        spelling += f"/--no-{spelling[2:]}"
    default = field.default if isinstance(field.default, int | float | str) else None
    option = typer.Option(spelling, metavar=flag.metavar, help=flag.help)
    return parameter.replace(annotation=Annotated[flag.type | None, option], default=default)


def _read(name: str, flag: Flag, value: Any) -> Any:
    if flag.metavar != "JSON" or value is None:
        return value
    try:
        return jsontext.parse(value)
    except ValueError as error:
        raise OptionError(f"{name}: {error}", name) from None
