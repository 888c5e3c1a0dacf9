"""Published checkpoints against transformers. FORERUN_TEST_MODELS names them, or none is run."""

import json
import os

import numpy as np
import pytest
from transformers import AutoTokenizer

from forerun import LLM, SamplingParams
from forerun.models.loader import open_checkpoint
from forerun.text import Tokenizer
from forerun.text.tools import Tool, plan_chat
from test_oracle import errors
from test_tools import gather, record

pytestmark = pytest.mark.parametrize("model", os.environ.get("FORERUN_TEST_MODELS", "").split())

MESSAGES = [{"role": "user", "content": "How cold is it in Oslo? And in 北京?"}]


def test_prompt_ids(model):
    theirs = AutoTokenizer.from_pretrained(model)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    ours = Tokenizer(open_checkpoint(model).files)
    assert ours.encode(ours.render_chat(MESSAGES), False) == expected


# Four bits cost a small model most: SmolLM2-135M is off by 1.0.
@pytest.mark.parametrize(("quantization", "bound"), [(None, 0.02), ("int8", 0.15), ("int4", 1.5)])
def test_logprobs(model, quantization, bound):
    params = SamplingParams(temperature=0, max_tokens=48, logprobs=5, prompt_logprobs=5)
    [result] = LLM(model, quantization=quantization).chat(MESSAGES, params)
    assert np.mean(errors(model, result)) < bound


def test_a_tool_call(model):
    tool = Tool("get_weather", "The weather in a city", record({"city": {"enum": ["Oslo"]}}))
    tokenizer = Tokenizer(open_checkpoint(model).files)
    plan = plan_chat(
        tokenizer,
        MESSAGES,
        tools=[tool],
        tool_choice=tool,
        template_kwargs={"enable_thinking": False},
    )
    prompt = {"prompt_token_ids": tokenizer.encode(plan.prompt, add_special_tokens=False)}
    params = SamplingParams(temperature=0, max_tokens=1000, structured_outputs=plan.constraint)
    [result] = LLM(model).generate(prompt, params)
    text = b"".join(
        tokenizer.spelling(each) if each in plan.markers else tokenizer.piece(each)
        for each in result.outputs[0].token_ids
    )
    [(name, arguments)] = gather(plan.parser(), [text.decode(errors="replace")]).calls
    assert (name, json.loads(arguments)) == ("get_weather", {"city": "Oslo"})
