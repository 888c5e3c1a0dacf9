"""The requests of a scenario."""

import copy
from typing import Any, NamedTuple

from forerun import SamplingParams
from forerun.config.structured import StructuredOutputsParams
from forerun.text.chat import ChatTemplate
from forerun.text.tools import Tool, plan_chat
from harness import FAILS_MIDWAY
from live_server import HELLO, HERMES, WEATHER, XML

ORDER = {
    "type": "object",
    "properties": {
        "customer": {"type": "string", "maxLength": 12},
        "items": {"type": "array", "items": {"enum": ["tea", "猫", 7, None]}, "minItems": 3},
        "paid": {"type": "boolean"},
    },
    "required": ["customer", "items"],
    "additionalProperties": False,
}
SHAPES = [
    {"regex": "([a-m ]{60}[0-9]{5}){6}"},
    {"regex": "([a-c]{2,30}, the sky is blue[0-9]{3})+"},
    {"regex": "(é|🙂|[0-9]){20,40}"},
    {"json": ORDER},
    {"json_object": True},
    {"choice": ["yes", "yes, sir", "the light crosses more air"]},
    {"grammar": 'root ::= item item item+\nitem ::= "(" item ")" | [x-z] [0-9]'},
    # Sibling branches reach the same lexer state, and differ in what may follow it.
    {"grammar": 'start: ("1" WORD "!" | "2" WORD "?" | "3" WORD "."){20}\nWORD: /[ab]{1,2}/'},
    {"grammar": FAILS_MIDWAY},
]
TOOLS = [
    Tool(WEATHER["name"], None, WEATHER["parameters"], strict=True),
    Tool("order", "Places an order.", ORDER),
]


class Case(NamedTuple):
    prompt: dict
    options: dict[str, Any]  # of `SamplingParams`
    markers: frozenset = frozenset()

    def request(self, processor, **changes):
        return processor.prepare(
            self.prompt, SamplingParams(**self.options | changes), self.markers
        )


def draw_case(rng, processor, model, earlier, rehearse):
    """`rehearse(case)` gives the text that a case's first choice would have."""
    size, room = processor.vocab_size, processor.max_len
    ids = [rng.randrange(size) for _ in range(rng.choice([1, 5, 31, 32, 33, 64, 100]))]
    if earlier and rng.random() < 0.4:
        ids = [*rng.choice(earlier).prompt["prompt_token_ids"][: rng.choice([32, 70, 999])], *ids]
    del ids[min(room - rng.choice([1, 9, 40]), 150) :]
    case = Case({"prompt_token_ids": ids}, draw_options(rng, size))

    kind = "free" if model.is_small else rng.choice(["free", "free", "shaped", "shaped", "tools"])
    if kind == "free":
        case.options["ignore_eos"] = rng.random() < 0.7
    elif kind == "shaped":
        case.options["structured_outputs"] = rng.choice(SHAPES)
    else:
        case = _with_tools(rng, processor, case)

    if rng.random() < 0.4 and len(text := rehearse(case)) > 8:
        start = rng.randrange(len(text) - 4)
        if rng.random() < 0.5:
            case.options["stop"] = [text[start : start + rng.randint(1, 9)], text[:3] + "\0"]
        else:
            case.options["prediction"] = f"{text[:start]} not this {text[start + 3 :]}"
    return case


def draw_options(rng, size):
    def seldom(*values):
        return rng.choice(values) if rng.random() < 0.25 else None

    max_tokens = rng.choice([0, 1, 2, 12, 40, 90, 90, 200, 330])
    logprobs = rng.choice([None, 0, 0, 3])
    return {
        "n": seldom(2, 3) if max_tokens < 100 else 1,
        "seed": rng.getrandbits(64),
        "temperature": rng.choice([0, 0.7, 1, 1, 6]),
        "top_p": seldom(0.3, 0.9),
        "top_k": seldom(1, 20),
        "min_p": seldom(0.02),
        "max_tokens": max_tokens,
        "min_tokens": seldom(max_tokens // 2, max_tokens),
        "stop_token_ids": seldom(rng.sample(range(size), 4)),
        "repetition_penalty": seldom(0.8, 1.3),
        "presence_penalty": seldom(-1, 1),
        "frequency_penalty": seldom(-0.1, 0.5),
        "logit_bias": seldom({rng.randrange(size): rng.choice([-100, 3, 6]) for _ in range(5)}),
        "logprobs": logprobs,
        "prompt_logprobs": seldom(0, 2),
        "include_stop_str_in_output": seldom(True),
        "skip_special_tokens": seldom(False),
        "thinking_token_budget": rng.choice([None, 0, 7, 30]),
        "repetition_detection": seldom({"max_pattern_size": 3, "min_count": 3}),
        "logprob_token_ids": None if logprobs is None else seldom(rng.sample(range(size), 3)),
        "cache_salt": seldom("a", "b"),
        "speculate": rng.random() < 0.9,
    }


def _with_tools(rng, processor, case):
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.template = ChatTemplate("drawn", {"default": rng.choice([HERMES, XML])}, {})
    plan = plan_chat(
        tokenizer,
        HELLO,
        tools=TOOLS,
        tool_choice=rng.choice(["auto", "none", "required", *TOOLS]),
        parallel=rng.random() < 0.5,
        output=rng.choice([None, StructuredOutputsParams(json=ORDER)]),
        template_kwargs={"enable_thinking": rng.random() < 0.3},
    )
    prompt = {"prompt_token_ids": processor.encode(plan.prompt, False)}
    return Case(prompt, case.options | {"structured_outputs": plan.constraint}, plan.markers)
