"""An adapter's files, laid over those of its model."""

from pathlib import Path
from typing import Any

from forerun.models.source import ModelFiles

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
_ADDED_TOKENS = ("added_tokens.json", "special_tokens_map.json")  # which go with that config
_REPLACEABLE = ("tokenizer.json", "tokenizer.model", "generation_config.json", *_TEMPLATES)


class RecordedFiles(ModelFiles):
    """Notes what it opens among the model's files, whose digests identify an engine."""

    def __init__(self, files: ModelFiles, record: dict[str, Path]) -> None:
        super().__init__(files.name, Path())
        self._files, self._record, self._prefix = files, record, "adapter/"
        while any(name.startswith(self._prefix) for name in record):  # it has an adapter already
            self._prefix += "adapter/"
        self.found = files.found
        record.update({self._prefix + name: path for name, path in files.found.items()})

    def find(self, filename: str) -> Path | None:
        if path := self._files.find(filename):
            self._record[self._prefix + filename] = path
        return path

    def size(self, filename: str) -> int | None:
        return self._files.size(filename)


class OverlaidFiles(ModelFiles):
    """Trainers save the tokenizer beside an adapter, often with new tokens or a new template."""

    def __init__(self, base: ModelFiles, adapter: ModelFiles) -> None:
        super().__init__(base.name, Path())
        self.found = base.found
        self._base, self._adapter = base, adapter
        self._own_config = adapter.json(_TOKENIZER_CONFIG)
        self.has_tokenizer = self._own_config is not None
        self._has_template = bool((self._own_config or {}).get("chat_template")) or any(
            adapter.size(it) is not None for it in _TEMPLATES
        )

    def find(self, filename: str) -> Path | None:
        return self._home(filename).find(filename)

    def size(self, filename: str) -> int | None:
        return self._home(filename).size(filename)

    def text(self, filename: str) -> str | None:
        return self._home(filename).text(filename)

    def json(self, filename: str) -> dict[str, Any] | None:
        if filename != _TOKENIZER_CONFIG or self._own_config is None:
            return self._home(filename).json(filename)
        if self._has_template:
            return self._own_config
        template = (self._base.json(filename) or {}).get("chat_template")
        return self._own_config | {"chat_template": template}

    def _home(self, filename: str) -> ModelFiles:
        is_own = (
            (filename in _TEMPLATES and self._has_template)
            or (filename in _ADDED_TOKENS and self.has_tokenizer)
            or (filename in _REPLACEABLE and self._adapter.size(filename) is not None)
        )
        return self._adapter if is_own else self._base
