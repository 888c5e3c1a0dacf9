"""`--replicas` on real Rays, which these tests start on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from unittest.mock import Mock, patch

import openai
import psutil
import pytest

from forerun import ForerunError, SamplingParams
from forerun.replicas.cluster import joined
from harness import plain_llm, prompt
from live_server import wait_until
from test_cli_process import start
from tiny_models import write_tiny_llama

TOKENS = 1500
CLUSTER = """
import os, sys
from forerun.replicas import cluster
cluster.prepare(None)
import ray
with cluster.joined(None, 2):
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("ray"), max_position_embeddings=8192)


@pytest.fixture
def environment():
    """Any request for the web would come to this test's own socket, and none may."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        yield os.environ | proxies | {name.upper(): it for name, it in proxies.items()}
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def started(environment, *arguments, **streams):
    streams = {"stdout": None, "stderr": None} | streams  # Ray would fill a pipe that nobody reads
    return start(*arguments, python=(), env=environment, text=True, **streams)


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def replicas_of(process):
    found = []
    for child in family(process):
        with contextlib.suppress(psutil.Error):
            found += [child] if "ServeReplica" in " ".join(child.cmdline()) else []
    return found


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_streams_outlive_a_replica(model, environment, tmp_path):
    log = tmp_path / "log"
    command = ["-m", "forerun", "serve", model, "--port", 0, "--replicas", 2, "--threads", 1]
    with (
        log.open("w") as errors,
        started(environment, *command, stdout=subprocess.PIPE, stderr=errors) as server,
    ):
        params = SamplingParams(seed=1, max_tokens=TOKENS, logprobs=0, ignore_eos=True)
        prompts = [prompt(70, seed) for seed in range(2)]
        expected = [it.outputs[0] for it in plain_llm(model).generate(prompts, params)]
        wait_until(lambda: "serving" in log.read_text() or server.poll() is not None, 240)
        [url] = re.findall(r"(http://\S+)/v1", log.read_text())
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", http_client=direct, max_retries=0)

        def complete(ids, **options):
            extra = {"ignore_eos": True, "return_token_ids": True}
            return client.completions.create(
                model=str(model), prompt=ids, seed=1, extra_body=extra, **options
            )

        def metric(name):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            text = opener.open(f"{url}/metrics").read().decode()
            return float(re.search(rf"\nforerun_{name} (\S+)", text)[1])

        for each, cached in zip([*prompts, *prompts[::-1]], [0, 0, 64, 64], strict=True):
            usage = complete(each["prompt_token_ids"], max_tokens=1).usage
            assert usage.prompt_tokens_details.cached_tokens == cached

        victim, _ = replicas_of(server)
        streams = [
            complete(it["prompt_token_ids"], max_tokens=TOKENS, logprobs=0, stream=True)
            for it in prompts
        ]
        firsts = [next(it) for it in streams]
        victim.kill()
        for first, stream, output in zip(firsts, streams, expected, strict=True):
            choices = [chunk.choices[0] for chunk in (first, *stream)]
            assert [token for it in choices for token in it.token_ids] == output.token_ids
            assert "".join(it.text for it in choices) == output.text
            scores = zip(output.token_ids, output.logprobs, strict=True)
            found = [each for it in choices for each in it.logprobs.token_logprobs]
            assert found == [own[token].logprob for token, own in scores]
        assert "lost its replica" in log.read_text()

        wait_until(lambda: " is ready" in log.read_text() and metric("engines") == 2, 240)
        before = metric("generated_tokens_total")
        with complete([1], max_tokens=8000, n=16, stream=True) as abandoned:
            next(abandoned)
        wait_until(lambda: metric("generated_tokens_total") > before and not metric("running"))
        assert metric("generated_tokens_total") < before + 8 * 8000

        everyone, replicas = family(server), replicas_of(server)
        for child in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                hosts = [it.laddr.ip for it in child.net_connections() if it.status == "LISTEN"]
                public = [it for it in hosts if not it.endswith(("127.0.0.1", "::1"))]
                assert len(public) <= (child in replicas), child  # Serve gives no choice there
        server.terminate()
        assert (server.wait(60), server.stdout.read()) == (0, "")
        wait_until(lambda: all(map(is_gone, everyone)))
    assert "Traceback" not in log.read_text()


def test_a_job_on_a_cluster_is_interrupted_and_resumes(
    model, environment, forerun, jsonl, tmp_path
):
    rows = [prompt(9, seed) | {"max_tokens": 200} for seed in range(40)]
    target, alone = tmp_path / "out.jsonl", tmp_path / "alone.jsonl"
    job = ["generate", model, "--input", jsonl(*rows, b"bad"), "--seed", 1, "--ignore-eos"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(environment, "-c", CLUSTER, **pipes) as cluster:
        forerun(*job, "--threads", 1, "--output", alone)
        address, token = cluster.stdout.readline().split()
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        job = ["-m", "forerun", *job, "--output", target, "--ray-address", address]
        job += ["--replicas", 2]

        with started(environment, *job, "--max-num-seqs", 1) as first:
            wait_until(lambda: target.exists() and target.stat().st_size, 240)
            first.send_signal(signal.SIGINT)
            assert first.wait(60) == 130
        wait_until(lambda: not replicas_of(cluster))
        with started(environment, *job, stderr=subprocess.PIPE) as second:
            errors = second.communicate(timeout=240)[1]
        assert second.returncode == 1 and re.search(r"resuming with [1-3]?\d rows? done", errors)
        cluster.terminate()
        assert cluster.wait(60) == 128 + signal.SIGTERM

    def essence(path):
        rows = map(json.loads, path.read_text().splitlines())
        return [(row["line"], row.get("outputs"), row.get("error")) for row in rows]

    assert essence(target) == essence(alone) and len(essence(alone)) == 41


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve M --ray-address auto", "needs --replicas"),
        ("serve M --replicas 0", "--replicas"),
        ("serve M --replicas 2 --ray-address local", "must name a cluster"),
        ("serve M --replicas 2 --ray-address ray://127.0.0.1:10001", "no URL"),
        ("generate M hi --replicas 2", "needs --input"),
    ],
)
def test_a_bad_flag_is_one_line(forerun, arguments, cause):
    ran = forerun(*arguments.split())
    assert ran.status == 2 and len(ran.err) == 1 and cause in ran.err[0]


def test_a_closed_port_is_refused_before_ray_tries_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", object())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with (
            pytest.raises(ForerunError, match=f"cannot join Ray at {address}: .*refused"),
            joined(address, 1),
        ):
            pass


def test_a_private_ray_that_cannot_start_is_an_error_for_users(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", Mock(init=Mock(side_effect=Exception("late\nmore"))))
    with (
        patch.dict(os.environ),
        pytest.raises(ForerunError, match=r"^cannot start Ray: late$"),
        joined(None, 1),
    ):
        pass


def test_a_missing_extra_is_one_line(model):
    code = "import sys; sys.modules['ray'] = None; from forerun.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", model, "--port", "0", "--replicas", "2"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1 and re.fullmatch(r'error: .*pip install "\.\[ray\]".*\n', ran.stderr)
