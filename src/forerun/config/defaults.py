"""What an engine's owner chooses for the requests that do not choose for themselves."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from forerun.config.checks import boolean, integer, json_object, merged, option, options
from forerun.config.foreign.translation import Translation
from forerun.config.sampling import NO_PENALTY, SamplingParams
from forerun.errors import OptionError

THINKING_SWITCHES = ("enable_thinking", "thinking")  # DeepSeek and Granite have the second

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "thinking_token_budget"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_DRAWING = (*_SAMPLING, "do_sample")


def _sampling(name: str, value: Mapping[str, Any]) -> dict[str, Any] | None:
    checked = SamplingParams(**value)
    return {key: getattr(checked, key) for key in sorted(value)} or None


@options()
class Defaults:
    seed: int | None = option(integer(-(2**63), 2**64 - 1), default=None)  # of requests' seeds
    sampling: Mapping[str, Any] | None = option(_sampling, default=None, hash=False)
    neutral_sampling: bool = option(boolean, default=False)  # in place of the model's own
    max_tokens: int | None = option(integer(1), default=None)
    max_new_tokens: int | None = option(integer(1), default=None)  # whatever a request asks for
    chat_template_kwargs: Mapping[str, Any] | None = option(json_object, default=None, hash=False)
    thinking: bool | None = option(boolean, default=None)

    @classmethod
    def take(cls, translation: Translation) -> "Defaults":
        """Removes from the settings those that it uses, and refuses any that is out of range."""
        taken: dict[str, Any] = {}
        for key in (*_SAMPLING, *(it.name for it in dataclasses.fields(cls))):
            if key in translation.settings:
                one = {key: translation.settings.pop(key)}
                one = {"sampling": one} if key in _SAMPLING else one
                try:
                    cls(**one)
                    taken = merged(taken, one)
                except OptionError as error:
                    translation.refuse(translation.sources[key], str(error))
        return cls(**taken)

    def generation_config(self, own: Mapping[str, Any]) -> Mapping[str, Any]:
        return {k: v for k, v in own.items() if not (self.neutral_sampling and k in _DRAWING)}

    def template_variables(self) -> dict[str, Any]:
        names = () if self.thinking is None else THINKING_SWITCHES
        return {**(self.chat_template_kwargs or {}), **dict.fromkeys(names, self.thinking)}

    def fill(self, params: SamplingParams) -> dict[str, Any]:
        """The values for what `params` leaves unset."""
        return {
            name: value
            for name, value in (self.sampling or {}).items()
            if getattr(params, name) is None or getattr(params, name) is NO_PENALTY
        }
