import hashlib
import json
import re
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save

from forerun.errors import ModelError, OptionError
from forerun.models.checkpoint import Checkpoint
from forerun.models.source import locate

NAME = "owner/model"


class Hub(ThreadingHTTPServer):
    """Enough of the hub's protocol to serve one repository to the real client."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.commit = "a" * 40
        self.files = {
            "config.json": b'{"model_type": "llama"}',
            "model.safetensors.index.json": b'{"weight_map": {"w": "part.safetensors"}}',
            "part.safetensors": save({"w": np.arange(4, dtype=np.float32)}),
            "stray.safetensors": b"stray",
            "pytorch_model.bin": b"pickle",
        }
        self.announced: str | None = None  # a commit that the API names in its place
        self.gated = False
        self.down = False
        self.failure: tuple[str, int, str] | None = None  # part of a path, a status, a message
        self.obeys_ranges = True
        self.requests = 0
        self.downloads: list[str] = []


class HubHandler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub = self.server
        hub.requests += 1
        cuts = {"owner": 5, "storage": 2}.get(self.path.split("/")[1], -1)  # before a file's path
        match urlsplit(self.path).path.split("/", cuts)[1:]:
            case _ if hub.down:
                self.answer(503)
            case _ if hub.failure and hub.failure[0] in self.path:
                self.answer(hub.failure[1], message=hub.failure[2])
            case ["api", "models", "owner", "model", "revision", "main"]:
                self.answer(
                    200, json.dumps({"id": NAME, "sha": hub.announced or hub.commit}).encode()
                )
            case ["api", "models", "owner", "model", "revision", _]:
                self.answer(404, error="RevisionNotFound")
            case ["api", "models", "owner", "model", "tree", _]:
                listing = [
                    {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                    for name, data in hub.files.items()
                ]
                self.answer(200, json.dumps(listing).encode())
            case ["owner", "model", "resolve", _, _] if hub.gated:
                self.answer(401, error="GatedRepo")
            case ["owner", "model", "resolve", revision, _] if revision not in ("main", hub.commit):
                self.answer(404, error="RevisionNotFound")
            case ["owner", "model", "resolve", _, name] if name not in hub.files:
                self.answer(404, error="EntryNotFound")
            case ["owner", "model", "resolve", _, name] if "Range" in self.headers:
                self.answer(302, location=f"/storage/{name}")  # as the hub does for large files
            case ["storage", name] if hub.obeys_ranges:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                self.answer(206, hub.files[name][first : last + 1])
            case ["storage", name]:
                self.answer(200, hub.files[name])
            case ["owner", "model", "resolve", _, name]:
                if self.command == "GET":
                    hub.downloads.append(name)
                self.answer(200, hub.files[name])
            case _:
                self.answer(404, error="RepoNotFound")

    do_HEAD = do_GET

    def answer(
        self, status: int, body: bytes = b"", error: str = "", location: str = "", message: str = ""
    ) -> None:
        self.send_response(status)
        if message:
            self.send_header("X-Error-Message", message)
        if location:
            self.send_header("Location", location)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", digest(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def digest(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(autouse=True)
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def weights(checkpoint: Checkpoint) -> list[float]:
    return checkpoint.tensor("w", (4,)).read(0, 4).tolist()


def refusal(model: str, revision: str | None = None) -> str:
    with pytest.raises(ModelError) as caught:
        Checkpoint(locate(model, revision))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_downloads_only_what_is_needed_when_it_is_needed(hub: Hub) -> None:
    checkpoint = Checkpoint(locate(NAME, None))
    assert hub.downloads == ["config.json"]
    assert weights(checkpoint) == [0, 1, 2, 3]
    assert hub.downloads == ["config.json", "model.safetensors.index.json", "part.safetensors"]


def test_a_downloaded_model_makes_no_request(hub: Hub) -> None:
    weights(Checkpoint(locate(NAME, None)))
    hub.requests = 0
    files = locate(NAME, None)
    assert weights(Checkpoint(files)) == [0, 1, 2, 3]
    assert files.find("chat_template.jinja") is None
    assert hub.requests == 0


def test_a_failed_download_is_not_an_absent_file(hub: Hub) -> None:
    files = locate(NAME, None)
    hub.down = True
    with pytest.raises(ModelError, match=r"cannot download part\.safetensors: .*503"):
        files.find("part.safetensors")
    hub.down = False
    assert files.find("part.safetensors") is not None


def test_a_download_by_another_program_works_offline_once_it_has_weights(hub: Hub) -> None:
    hf_hub_download(NAME, "config.json")
    hub.down = True
    assert "partly downloaded" in refusal(NAME)
    hub.down = False
    hf_hub_download(NAME, "model.safetensors.index.json")
    hf_hub_download(NAME, "part.safetensors")
    hub.down = True
    assert weights(Checkpoint(locate(NAME, None))) == [0, 1, 2, 3]


def test_hub_refusals_name_their_cause(hub: Hub) -> None:
    assert "owner/typo: no such folder or hub model" in refusal("owner/typo")
    assert "no such revision" in refusal(NAME, "v9")
    hub.gated = True
    assert "gated" in refusal(NAME)


@pytest.mark.parametrize(
    ("status", "message", "cause"),
    [
        (403, "", "no such folder or hub model (HTTP 403); check the spelling"),
        (404, "", "no such folder or hub model (HTTP 404); check the spelling"),
        (401, "Invalid username or password.", "no such folder or hub model (HTTP 401"),
        (401, "Invalid credentials in Authorization header", "the hub rejects your token"),
        (403, "Access to this resource is disabled.", "has been disabled on the hub"),
        (403, "Blocked by policy", "(HTTP 403: Blocked by policy)"),
        (429, "", "the hub limits your requests (HTTP 429)"),
        (500, "", "the hub is failing (HTTP 500)"),
        (400, "", "the hub refused the request (HTTP 400)"),
    ],
)
def test_a_failed_search_is_one_line_wherever_the_name_is_given(
    hub: Hub, forerun: Any, tiny: Path, status: int, message: str, cause: str
) -> None:
    hub.failure = "/api/", status, message
    for name in (NAME, f"{NAME}:Q8_0"):
        for arguments in ([name, "sky"], [tiny, "sky", "--draft", name]):
            ran = forerun("generate", *arguments)
            [line] = ran.err
            assert ran.status == 1 and NAME in line and cause in line and "None" not in line


@pytest.mark.parametrize(
    ("status", "cause"),
    [(401, "denies access"), (403, "denies access"), (404, "no longer has it"), (429, "limits")],
)
def test_a_failed_download_names_its_file_and_cause(hub: Hub, status: int, cause: str) -> None:
    files = locate(NAME, None)
    hub.failure = "part.safetensors", status, ""
    expected = rf"^{NAME}: cannot download part\.safetensors: the hub {cause} [^\n]*$"
    with pytest.raises(ModelError, match=expected):
        files.find("part.safetensors")
    with pytest.raises(ModelError, match=expected):
        next(files.chunks("part.safetensors", 0, 8))


def test_a_wrong_revision_is_named(hub: Hub) -> None:
    assert refusal(NAME, "v9") == f"{NAME} has no such revision on the hub: 'v9'"
    hub.failure = "v9", 403, ""  # as a mirror answers
    assert "hub model with the revision 'v9' (HTTP 403)" in refusal(NAME, "v9")


def test_failures_on_this_side_are_told_apart(
    hub: Hub, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "no such folder, and HF_HUB_OFFLINE is set" in refusal(NAME)
    with monkeypatch.context() as patch:
        (tmp_path / "file").touch()
        patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file"))
        assert re.search(r"a local file failed \(.*\); the cache is .*file$", refusal(NAME))
    monkeypatch.setattr(HubHandler, "do_GET", lambda handler: None)  # it hangs up
    assert "the hub at 127.0.0.1 is out of reach" in refusal(NAME)


def test_an_unreachable_hub(hub: Hub) -> None:
    hub.down = True
    assert "503" in refusal(NAME)


def test_a_repository_with_no_config(hub: Hub) -> None:
    del hub.files["config.json"]
    assert "has no config.json" in refusal(NAME)


def test_bad_paths_are_refused_without_asking_the_hub(tmp_path: Path, hub: Hub) -> None:
    (tmp_path / "model.gguf").touch()
    assert "is a file" in refusal(str(tmp_path / "model.gguf"))
    assert "no such folder" in refusal(str(tmp_path / "absent"))
    assert "no such folder" in refusal("./absent")
    assert "has no config.json" in refusal(str(tmp_path))
    assert "neither a folder nor a hub name" in refusal("")
    assert "neither a folder nor a hub name" in refusal("two words")
    with pytest.raises(OptionError, match="revision"):
        locate(str(tmp_path), "main")
    assert hub.requests == 0


def test_json_may_start_with_a_byte_order_mark(tmp_path: Path) -> None:
    (tmp_path / "a.json").write_text('{"é": 1}', "utf-8-sig")
    files = locate(str(tmp_path), None)
    assert files.json("a.json") == {"é": 1}
    assert files.json("b.json") is None


@pytest.mark.parametrize("content", [b"", b'{"a":', b"[1]", b'{"\xff": 1}'])
def test_malformed_json_is_named(tmp_path: Path, content: bytes) -> None:
    (tmp_path / "config.json").write_bytes(content)
    assert "config.json" in refusal(str(tmp_path))


def test_a_mirror_whose_api_names_a_commit_that_it_lacks(hub: Hub) -> None:
    hub.announced, hub.failure = "b" * 40, ("b" * 40, 404, "")
    assert "w" in Checkpoint(locate(NAME))


def test_another_programs_download_from_a_commit_that_a_mirror_cannot_list(hub: Hub) -> None:
    served, hub.commit = hub.commit, "b" * 40
    for name in ("config.json", "part.safetensors"):
        hf_hub_download(NAME, name)
    hub.commit, hub.failure = served, ("b" * 40, 404, "")
    assert "w" in Checkpoint(locate(NAME))
