"""What `LLM.get_tokenizer` gives: the calls that scripts make on a tokenizer of transformers."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

import tokenizers

from forerun.config.checks import brief, is_integer
from forerun.errors import NoTemplateError, OptionError, PromptError
from forerun.text.conversations import ChatOptions, is_batch_of_conversations
from forerun.text.given_template import with_template
from forerun.text.tokenizer import Tokenizer

Ids = SupportsIndex | Iterable[SupportsIndex]


class Encoded(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class ScriptTokenizer:
    """It gives lists, never tensors, and pads nothing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._own = tokenizer
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.definition())
        self.bos_token, self.eos_token, self.pad_token, self.unk_token = named = [
            tokenizer.named_tokens.get(f"{it}_token") for it in ("bos", "eos", "pad", "unk")
        ]
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = (
            None if it is None else tokenizer.token_id(it) for it in named
        )
        self.vocab_size = self._backend.get_vocab_size(with_added_tokens=False)

    @property
    def chat_template(self) -> str | None:
        with contextlib.suppress(NoTemplateError):
            return self._own.template.source(with_tools=False)
        return None

    def __len__(self) -> int:
        return self._own.size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoded:
        if isinstance(text, str):
            return _encoded(self.encode(text, add_special_tokens), is_batch=False)
        return _encoded([self.encode(it, add_special_tokens) for it in text], is_batch=True)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise PromptError(f"expected text, not {brief(text)}")
        return self._own.encode(text, add_special_tokens)

    def tokenize(self, text: str) -> list[str]:
        return [self._token(id) for id in self.encode(text, add_special_tokens=False)]

    def decode(self, token_ids: Ids, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(_listed(token_ids), skip_special_tokens))

    def batch_decode(
        self, sequences: Iterable[Ids], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if isinstance(tokens, str):
            id = self._own.token_id(tokens)
            return self.unk_token_id if id is None else id
        return [self.convert_tokens_to_ids(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: Ids) -> Any:
        tokens = [self._token(id) for id in _listed(ids)]
        return tokens if isinstance(ids, Iterable) else tokens[0]

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """The prompt that `LLM.chat` would use, for one conversation or each of several."""
        for option in ("return_tensors", "padding", "truncation"):
            if variables.pop(option, None):
                raise OptionError(f"{option}: use the tokenizer of transformers for this", option)
        options = ChatOptions.checked(
            tools, variables, add_generation_prompt, continue_final_message
        )
        tokenizer = with_template(self._own, chat_template)
        is_batch = is_batch_of_conversations(conversation)
        each = conversation if is_batch else [conversation]
        made: list[Any] = [options.plan(tokenizer, messages).prompt for messages in each]
        if tokenize:
            made = [tokenizer.encode(text, add_special_tokens=False) for text in made]
        result = made if is_batch else made[0]
        return _encoded(result, is_batch) if tokenize and return_dict else result

    def _token(self, id: int) -> str:
        return self._backend.id_to_token(id) or ""


def _listed(ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids  # an array or a tensor
    listed = list(ids) if isinstance(ids, Iterable) else [ids]
    for id in listed:
        if not is_integer(id, 0, 2**32 - 1):
            raise PromptError(f"a token id must be an integer from 0, not {brief(id)}")
    return listed


def _encoded(ids: list[Any], is_batch: bool) -> Encoded:
    mask = [[1] * len(each) for each in ids] if is_batch else [1] * len(ids)
    return Encoded(input_ids=ids, attention_mask=mask)
