"""A request as plain data, and the checks that make one from what a user gives."""

import copy
import dataclasses
import numbers
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forerun.config import SamplingParams
from forerun.config.checks import brief
from forerun.config.defaults import Defaults
from forerun.errors import ContextError, ModelError, OptionError, PromptError
from forerun.outputs import Delta
from forerun.sampling.constraint import Budget
from forerun.sampling.grammar import Grammar, Grammars
from forerun.sampling.sampler import Biases
from forerun.sampling.thinking import ThinkingBudget
from forerun.speculation.index import NgramTable
from forerun.speculation.prediction import index_prediction
from forerun.text import StopStrings, Tokenizer

Prompt = str | Mapping[str, Any]

_RANDOM_SEEDS = (None, -1)  # the second as in vLLM and llama.cpp
_LONG_PROMPT = 8192  # tokens. A shorter one is indexed within a millisecond, if a drafter asks


@dataclass(frozen=True, slots=True)
class Compiled:
    """What is worked out from a request before it reaches the engine's thread, once for all its
    choices. All but `prompt` and `thinking` also serves other prompts with the same options."""

    vocab_size: int
    biases: Biases
    stop: StopStrings
    grammar: Grammar | None
    prediction: NgramTable | None
    prompt: NgramTable
    thinking: ThinkingBudget | None = None
    budget: Budget = field(default_factory=Budget)  # for the target's matchers
    drafting_budget: Budget = field(default_factory=Budget)


@dataclass(frozen=True, slots=True)
class Request:
    """With `prior_output`, this is enough to continue a request on any engine like its first."""

    prompt_ids: tuple[int, ...]
    params: SamplingParams  # with nothing unset
    stop_ids: frozenset[int]
    prediction_ids: tuple[int, ...]
    visible_special_ids: frozenset[int]  # special tokens that the reply's text spells out
    compiled: Compiled | None = field(default=None, compare=False)  # None on its way to a replica
    prior_output: Sequence[Delta] = ()  # all that each choice has been given, as one delta


@dataclass(frozen=True, slots=True)
class InputProcessor:
    """Turns prompts into requests that one engine is sure to be able to finish."""

    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    end_of_turn_ids: frozenset[int]
    vocab_size: int
    max_len: int
    cache_tokens: int
    grammars: Grammars
    ngram_sizes: Sequence[int] = ()  # that the drafters look up
    # For requests with no seed. A seeded generator makes a whole run repeatable.
    seeds: random.Random = field(default_factory=random.SystemRandom, compare=False)
    defaults: Defaults = field(default_factory=Defaults)

    def with_defaults(self, defaults: Defaults) -> "InputProcessor":
        """It shares this one's tokenizer, whose template gets the default variables."""
        self.tokenizer.template.default_kwargs = defaults.template_variables()
        return dataclasses.replace(
            self,
            generation_config=defaults.generation_config(self.generation_config),
            seeds=self.seeds if defaults.seed is None else random.Random(defaults.seed % 2**64),
            defaults=defaults,
        )

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        visible_special_ids: frozenset[int] = frozenset(),
        same_params_as: Request | None = None,
    ) -> Request:
        """With `same_params_as`, the work on `params` is not repeated."""
        if not isinstance(params, SamplingParams):
            raise OptionError(f"expected SamplingParams, not {brief(params)}")
        ids = self._checked_ids(self._tokenize(prompt))
        max_tokens = self._reply_room(len(ids), params.max_tokens, params.min_tokens)
        common = same_params_as or self._without_prompt(params)
        resolved = copy.copy(common.params)  # `replace` would check every stop string again
        vars(resolved).update(
            seed=self.seeds.getrandbits(64) if params.seed in _RANDOM_SEEDS else params.seed,
            max_tokens=max_tokens,
            min_tokens=min(params.min_tokens, max_tokens),
        )
        if not params.skip_special_tokens:
            visible_special_ids = self.tokenizer.controls.ids
        request = dataclasses.replace(
            common, prompt_ids=ids, params=resolved, visible_special_ids=visible_special_ids
        )
        return self.compile(request)

    def compile(self, request: Request) -> Request:
        params, prompt = request.params, NgramTable(request.prompt_ids)
        if params.speculate and len(request.prompt_ids) >= _LONG_PROMPT:
            prompt.build(self.ngram_sizes)
        if request.compiled:
            compiled = dataclasses.replace(request.compiled, prompt=prompt)
        else:
            shape = params.structured_outputs
            compiled = Compiled(
                self.vocab_size,
                Biases(self._suppressed() | (params.logit_bias or {}), request.stop_ids),
                StopStrings(params.stop),
                self.grammars.compile(shape) if shape else None,
                index_prediction(request.prediction_ids) if request.prediction_ids else None,
                prompt,
            )
        if (budget := params.thinking_token_budget) is not None:
            thinking = ThinkingBudget.of(
                self.tokenizer, self.vocab_size, request.prompt_ids, budget
            )
            compiled = dataclasses.replace(compiled, thinking=thinking)
        return dataclasses.replace(request, compiled=compiled)

    def _suppressed(self) -> dict[int, float]:
        """A bias and not a ban, so that a grammar that needs one of them still has a token."""
        ids = self.generation_config.get("suppress_tokens") or []
        if not isinstance(ids, list) or any(type(id) is not int for id in ids):
            raise ModelError(
                "in the model's generation_config.json, suppress_tokens must be a list of ids, "
                f"not {brief(ids)}"
            )
        return {id: -100.0 for id in ids if 0 <= id < self.vocab_size}

    def _without_prompt(self, params: SamplingParams) -> Request:
        for option in ("stop_token_ids", "logit_bias", "logprob_token_ids"):
            if (largest := max(getattr(params, option) or (), default=0)) >= self.vocab_size:
                raise OptionError(f"{option}: {self._outside(largest)}", option)
        ends = () if params.ignore_eos else self.end_of_turn_ids
        stop_ids = frozenset(id for id in (*ends, *params.stop_token_ids) if id < self.vocab_size)
        if params.min_tokens and len(stop_ids) == self.vocab_size:
            raise OptionError("min_tokens cannot be met when every token stops", "min_tokens")
        predicted = self.tokenizer.encode(params.prediction, False) if params.prediction else []
        prediction_ids = tuple(id for id in predicted if id < self.vocab_size)
        if chosen := self.defaults.fill(params):
            params = dataclasses.replace(params, **chosen)
        filled = params.with_defaults(self.generation_config)
        return Request((), filled, stop_ids, prediction_ids, frozenset())

    def _tokenize(self, prompt: Prompt) -> Sequence[Any]:
        match prompt:
            case str(text):
                return self.encode(text, add_special_tokens=True)
            case {"prompt": str(text)} if len(prompt) == 1:
                return self.encode(text, add_special_tokens=True)
            case {"messages": messages} if len(prompt) == 1:
                return self.encode(self.tokenizer.render_chat(messages), add_special_tokens=False)
            case {"prompt_token_ids": list() | tuple() | range() as ids} if len(prompt) == 1:
                return ids
            case {"prompt_token_ids": np.ndarray(ndim=1) as array} if len(prompt) == 1:
                return list(array)
        raise PromptError(
            'a prompt is text, {"prompt_token_ids": [...]} or {"messages": [...]}, '
            f"not {brief(prompt)}"
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Tokenizing takes far more time and memory than the text itself.
        size = len(text)
        if size > self.max_len and size > self.max_len * self.tokenizer.longest_token_chars:
            raise ContextError(
                f"the prompt is too long: it has {len(text)} characters, too many for the "
                f"context of {self.max_len} tokens"
            )
        return self.tokenizer.encode(text, add_special_tokens)

    def _checked_ids(self, ids: Sequence[Any]) -> tuple[int, ...]:
        if not ids:
            raise PromptError("the prompt is empty")
        if len(ids) > self.max_len:
            raise ContextError(
                f"the prompt is too long: it has {len(ids)} tokens, "
                f"more than the context of {self.max_len}"
            )
        return tuple(self._integers(ids))

    def _integers(self, ids: Iterable[Any]) -> Iterable[int]:
        for id in ids:
            if type(id) is not int and (type(id) is bool or not isinstance(id, numbers.Integral)):
                raise PromptError(f"a token id must be an integer, not {brief(id)}")
            if not 0 <= int(id) < self.vocab_size:
                raise PromptError(f"in the prompt, {self._outside(int(id))}")
            yield int(id)

    def _outside(self, id: int) -> str:
        return f"token id {brief(id)} is outside the vocabulary of {self.vocab_size}"

    def _reply_room(self, prompt_length: int, max_tokens: int | None, min_tokens: int) -> int:
        room = self.max_len - prompt_length
        if room == 0 and max_tokens != 0:
            raise ContextError(
                f"the prompt is too long: it fills the whole context of {self.max_len} tokens, "
                "which leaves no room for a reply"
            )
        if max_tokens is None:
            usual = min(self.cache_tokens - prompt_length, self.defaults.max_tokens or room)
            max_tokens = max(1, min_tokens, usual)
        max_tokens = min(max_tokens, room, self.defaults.max_new_tokens or room)
        if prompt_length + max_tokens > self.cache_tokens:
            raise ContextError(
                f"the prompt is too long: its {prompt_length} tokens and a reply of {max_tokens} "
                f"do not fit the KV cache of {self.cache_tokens}; "
                "ask for less or raise kv_cache_tokens"
            )
        return max_tokens
