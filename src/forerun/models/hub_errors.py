"""The hub client's errors, which run to many lines, as one line that names the likely cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from forerun.errors import ModelError

_LOG_IN = "run `hf auth login`"


@contextmanager
def hub_errors(name: str, filename: str = "", revision: str | None = None) -> Iterator[None]:
    """Around a download of `filename` or, with none, the search for the repository."""
    from huggingface_hub import errors

    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError as error:
        raise ModelError(f"{name!r} is neither a folder nor a hub name (owner/model)") from error
    except Exception as error:  # its HTTP and storage libraries share no narrower base
        # After most failures the client tries its cache, and reports that miss instead.
        is_miss = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ if is_miss else None) or error
        raise ModelError(_explain(cause, name, filename, revision)) from error


def _explain(error: BaseException, name: str, filename: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    start = f"{name}: cannot download {filename}:" if filename else f"{name}: no such folder, and"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{start} HF_HUB_OFFLINE is set; unset it to download from the hub"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on the hub, then {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no such revision on the hub" + (f": {revision!r}" if revision else "")
    if not isinstance(error, errors.HfHubHTTPError):
        reason = _first_line(str(error)) or type(error).__name__
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return f"{start} a local file failed ({reason}); the cache is {constants.HF_HUB_CACHE}"
        host = urlsplit(constants.ENDPOINT).hostname
        return f"{start} the hub at {host} is out of reach ({reason}); check the network"

    status, said = error.response.status_code, _first_line(error.server_message or "")
    answer = f"HTTP {status}: {said}" if said else f"HTTP {status}"
    if status == 401 and said.startswith(("Invalid credentials", "Invalid user token")):
        return f"{start} the hub rejects your token ({answer}); correct HF_TOKEN, or {_LOG_IN}"
    if isinstance(error, errors.DisabledRepoError):
        return f"{name} has been disabled on the hub"
    # So as not to reveal a private name, the hub and its mirrors give any of these for a wrong one.
    if status in (401, 403, 404) and not filename:
        what = f"hub model with the revision {revision!r}" if revision else "hub model"
        return (
            f"{name}: no such folder or {what} ({answer}); "
            f"check the spelling or, for a private one, {_LOG_IN}"
        )
    if status in (401, 403):
        return f"{start} the hub denies access ({answer}); {_LOG_IN} with a token that may read it"
    if status == 404:
        return f"{start} the hub no longer has it ({answer}); give a newer commit as revision"
    if status == 429:
        return f"{start} the hub limits your requests ({answer}); wait, or {_LOG_IN}"
    if status >= 500:
        return f"{start} the hub is failing ({answer}); try again later"
    return f"{start} the hub refused the request ({answer})"


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].rstrip(".\r")
