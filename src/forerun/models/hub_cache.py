"""Reads what the hub's client has stored, since importing the client takes a quarter of a second.

Whatever is absent or in an unknown form is left to the client.
"""

import json
import re
from pathlib import Path

_NAME = re.compile(r"(?!.*--)[\w.-]+(/[\w.-]+)?")
_COMMIT = re.compile("[0-9a-f]{40}")
_LISTING_VERSION = 1


def stored_commit(name: str, revision: str | None) -> tuple[Path, dict[str, int]] | None:
    """The commit's folder, and the size of each of its files, downloaded or not."""
    from huggingface_hub import constants

    if not _NAME.fullmatch(name):
        return None
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    repository, commit = cache / f"models--{name.replace('/', '--')}", revision or "main"
    try:
        if not _COMMIT.fullmatch(commit):
            commit = (repository / "refs" / commit).read_text()
        listing = json.loads((repository / "trees" / f"{commit}.json").read_bytes())
        if listing["format_version"] != _LISTING_VERSION:
            return None
        sizes = {filename: int(it["size"]) for filename, it in listing["files"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return repository / "snapshots" / commit, sizes
