"""What to tell a user who names a model as Ollama does."""

import contextlib
import os
import re
from collections.abc import Iterator

from forerun.errors import ModelError

_INSTEAD = (
    "give a Hugging Face name, as owner/model or owner/repo-GGUF:Q4_K_M, or the file that "
    "`ollama show --modelfile {}` prints after FROM"
)


@contextlib.contextmanager
def explaining_name(model: str) -> Iterator[None]:
    """Around the loading of `model`. A name with no tag may yet be one of the hub's oldest."""
    name, _, tag = model.partition(":")
    is_local = any(os.path.exists(os.path.expanduser(it)) for it in (model, name))
    if not is_local and (short := re.fullmatch(r"(?:hf|huggingface)\.co/(.+/.+)", model)):
        raise ModelError(f"{model}: leave out the host, as in {short[1]}")
    is_bare = not is_local and re.fullmatch(r"[a-z][\w.-]*", name) and not name.endswith(".gguf")
    if is_bare and tag:
        raise ModelError(f"{model} looks like a name of Ollama's; {_INSTEAD.format(model)}")
    try:
        yield
    except ModelError as error:
        if is_bare and str(error).startswith(f"{model}: no such folder"):
            hint = f"If it is a name of Ollama's, {_INSTEAD.format(model)}"
            raise ModelError(f"{error}. {hint}") from error
        raise
