"""An adapter's adapter_config.json."""

import math
import re
from typing import Any

from forerun.config.checks import brief, is_number
from forerun.errors import ModelError
from forerun.models.checkpoint import ADAPTER

# The others rewrite the model's own weights, and the adapter fits only the result.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
# peft names its variants in these ways, so one that is newer than this file is refused too.
_VARIANT = re.compile(r"use_.+|.+_config|alora_invocation_tokens|layer_replication")
_READ = ("use_dora", "use_rslora")
_ONLY_FOR_TRAINING = (
    *("megatron_config", "runtime_config", "eva_config", "loftq_config", "corda_config"),
    *("astra_config", "lora_ga_config"),
)
_MAX_RANK = 2**16


class AdapterSettings:
    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name, self.config = name, config
        self._refuse_variants()
        self.is_dora = self._get("use_dora", bool, False)
        self._is_stabilized = self._get("use_rslora", bool, False)
        self._ranks = self._by_pattern("rank_pattern", "r")
        self._alphas = self._by_pattern("alpha_pattern", "lora_alpha")
        if not all(type(rank) is int and 0 < rank <= _MAX_RANK for _, rank in self._ranks):
            raise self.refusal(f"r and rank_pattern in {ADAPTER} must give positive integers")
        if not all(is_number(alpha, -1e30, 1e30) for _, alpha in self._alphas):
            raise self.refusal(f"lora_alpha and alpha_pattern in {ADAPTER} must give numbers")
        self._copied = tuple(map(str, self._get("modules_to_save", list, [])))
        self._parameters = tuple(f".{it}" for it in self._get("target_parameters", list, []))

    @property
    def base(self) -> tuple[str, str | None]:
        """The model that it was trained on, and that one's revision."""
        model = self._get("base_model_name_or_path", str, "")
        if not model or "\0" in model:
            raise self.refusal(f"{ADAPTER} names no base model; give one, with this as its lora")
        return model, self._get("revision", str, "") or None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        if f".{module}.weight".endswith(self._parameters):
            module += ".weight"  # as its patterns see it
        rank, alpha = (
            next(value for pattern, value in table if pattern.match(module))
            for table in (self._ranks, self._alphas)
        )
        return rank, alpha / (math.sqrt(rank) if self._is_stabilized else rank)

    def is_copied(self, module: str) -> bool:
        """Whether a copy of it was trained, which is then tied to nothing."""
        return module.endswith(self._copied)

    def trained_tokens(self, module: str) -> list[int]:
        ids = self.config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((it for name, it in ids.items() if module.endswith(name)), None)
        if not isinstance(ids, list) or any(type(it) is not int for it in ids):
            raise self.refusal(f"trainable_token_indices in {ADAPTER} has no ids for {module}")
        return ids

    def turns_experts(self, are_transposed: bool) -> bool:
        """Whether lora_A of stacked experts faces their outputs, as early releases had it."""
        version = re.findall(r"\d{1,9}", str(self.config.get("peft_version")))
        numbers = tuple(map(int, version[:3]))
        return numbers == (0, 19, 0) if are_transposed else numbers < (0, 19, 1)

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"{self.name}: {reason}")

    def _refuse_variants(self) -> None:
        config = self.config
        if (kind := config.get("peft_type")) != "LORA":
            raise self.refusal(f"peft_type {brief(kind)} is not supported; only LORA is")
        if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
            raise self.refusal(f"task_type {brief(task)} is not supported; only CAUSAL_LM is")
        if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
            raise self.refusal(
                f"init_lora_weights {brief(start)} is not supported, since it changes the base "
                "model too; convert the adapter to a plain LoRA, or merge it with peft"
            )
        for key, value in config.items():
            if value and _VARIANT.fullmatch(key) and key not in (*_READ, *_ONLY_FOR_TRAINING):
                raise self.refusal(f"adapters with {key} are not supported")

    def _by_pattern(self, key: str, usual: str) -> list[tuple[re.Pattern[str], Any]]:
        """The first pattern that matches a module counts, and the last matches all."""
        patterns = [*self._get(key, dict, {}).items(), (".*", self.config.get(usual, 8))]
        try:
            return [(re.compile(rf"(.*\.)?({it})$", re.DOTALL), value) for it, value in patterns]
        except re.error as error:
            raise self.refusal(f"{key} in {ADAPTER} has a bad pattern: {error}") from None

    def _get(self, key: str, kind: type, default: Any) -> Any:
        value = self.config.get(key)
        if not isinstance(value, kind | None):
            raise self.refusal(f"{key} in {ADAPTER} must be a {kind.__name__}, not {brief(value)}")
        return default if value is None else value
