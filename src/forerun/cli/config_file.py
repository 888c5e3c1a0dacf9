"""`--config FILE`: vLLM's and FastDeploy's flags in YAML."""

import json
from typing import Any

from forerun.config.foreign.rules import file_text
from forerun.errors import one_line


def read_flags(path: str) -> dict[str, list[str] | bool]:
    """Each flag's values, or whether a switch is on. Raises ValueError."""
    import yaml  # type: ignore[import-untyped]

    try:
        content = yaml.safe_load(file_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a mapping from flags to their values")
    return {
        f"--{key}": value if isinstance(value, bool) else _words(value)
        for key, value in content.items()
        if value is not None
    }


def _words(value: Any) -> list[str]:
    each = value if isinstance(value, list) else [value]
    return [json.dumps(it, default=str) if isinstance(it, dict) else str(it) for it in each]
