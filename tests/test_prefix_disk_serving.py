"""`forerun serve --prefix-cache-dir`, stopped by SIGTERM and started again."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from live_server import COMPLETIONS, wait_until
from test_prefix_disk import LONG, SLOW_DISK

BODY = {"prompt": LONG["prompt_token_ids"], "seed": 1, "max_tokens": 3, "logprobs": 2}


def serve_once(model, place, flags):
    log, environment = place / "log", os.environ | {"PYTHONPATH": str(place)}
    command = [sys.executable, "-m", "forerun", "serve", model, "--port", "0", "--threads", "1"]
    command += ["--prefix-cache-dir", "cache", *flags]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=place, env=environment, stderr=errors) as server,
    ):
        try:
            wait_until(lambda: "serving" in log.read_text() or server.poll() is not None, 240)
            [port] = re.findall(r":(\d+)/v1", log.read_text())
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("POST", COMPLETIONS, json.dumps(BODY))
                answer = json.load(connection.getresponse())
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0 and "Traceback" not in log.read_text()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"]


@pytest.mark.parametrize("flags", [[], ["--replicas", "2"]], ids=["one engine", "replicas"])
def test_what_is_pending_is_written_at_sigterm(tiny, flags, tmp_path):
    # Only in the processes that load an engine, which includes the replicas.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        f"if 'default_worker' in sys.orig_argv[1] or {not flags}:\n"
        f"    exec({SLOW_DISK.replace('0.2', '1')!r}, {{}})\n"
    )
    before, first = serve_once(tiny, tmp_path, flags)
    (tmp_path / "sitecustomize.py").unlink()
    after, second = serve_once(tiny, tmp_path, [])
    assert (before, after) == (0, 192) and first == second
