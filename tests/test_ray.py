"""`--replicas` on real Rays, which these tests start on loopback."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
import warnings
from types import SimpleNamespace
from unittest.mock import Mock, patch

import openai
import psutil
import pytest

from forerun import ForerunError, SamplingParams
from forerun.config import EngineConfig
from forerun.replicas.cluster import check_device, joined
from harness import plain_llm, prompt
from live_server import wait_until
from test_cli_process import start
from test_cli_repeating import retrain
from tiny_models import write_tiny_llama

TOKENS = 1500
CLUSTER = """
import os, sys
from forerun.replicas import cluster
cluster.prepare(None)
import ray
with cluster.joined(None, 2):
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    for _ in sys.stdin:  # another user takes a CPU
        user = ray.remote(num_cpus=1)(type("User", (), {"ready": lambda _: "busy"})).remote()
        print(ray.get(user.ready.remote()), flush=True)
"""
IMPATIENT = """
from forerun.cli import main
from forerun.replicas import deployment
deployment.MAX_UNPLACED_SECONDS = 0
main()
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
    model = shutil.copytree(original := model, tmp_path / "model")
    rows = [prompt(9, seed) | {"max_tokens": 200} for seed in range(40)]
    target, alone = tmp_path / "out.jsonl", tmp_path / "alone.jsonl"
    job = ["generate", model, "--input", jsonl(*rows, b"bad"), "--seed", 1, "--ignore-eos"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(environment, "-c", CLUSTER, **pipes) as cluster:
        forerun(*job, "--threads", 1, "--output", alone)
        address, token = cluster.stdout.readline().split()
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        on_one_engine = [*job, "--output", target]
        job = ["-m", "forerun", *on_one_engine, "--ray-address", address]
        job += ["--replicas", 2]

        with started(environment, *job, "--max-num-seqs", 1) as first:
            wait_until(lambda: target.exists() and target.stat().st_size, 240)
            first.send_signal(signal.SIGINT)
            assert first.wait(60) == 130
        wait_until(lambda: not replicas_of(cluster))
        retrain(model)
        assert "another model (model.safetensors differs)" in forerun(*on_one_engine).err[0]
        with started(environment, *job, stderr=subprocess.PIPE) as refused:
            errors = refused.communicate(timeout=240)[1]
        assert refused.returncode == 1 and "another model (model.safetensors differs)" in errors
        shutil.copy(original / "model.safetensors", model)
        with started(environment, *job, stderr=subprocess.PIPE) as second:
            errors = second.communicate(timeout=240)[1]
        assert second.returncode == 1 and re.search(r"resuming with [1-3]?\d rows? done", errors)
        assert forerun(*on_one_engine).err[0] == "resuming with 40 rows done"

        print(file=cluster.stdin, flush=True)
        assert cluster.stdout.readline() == "busy\n"
        with started(environment, "-c", IMPATIENT, *job[2:], stderr=subprocess.PIPE) as late:
            *_, error = late.communicate(timeout=240)[1].splitlines()
        assert late.returncode == 1 and "the cluster is busy" in error and "needs 1 CPU" in error
        wait_until(lambda: not replicas_of(cluster))
        cluster.terminate()
        assert cluster.wait(60) == 128 + signal.SIGTERM

    def essence(path):
        rows = map(json.loads, path.read_text().splitlines())
        return [(row["line"], row.get("outputs"), row.get("error")) for row in rows]

    assert essence(target) == essence(alone) and len(essence(alone)) == 41


@pytest.mark.parametrize(
    ("number", "is_starting", "status"),
    [(signal.SIGINT, True, 130), (signal.SIGTERM, True, 143), (signal.SIGKILL, False, -9)],
)
def test_no_process_outlives_a_private_ray(environment, number, is_starting, status):
    script = "from forerun.cli import app, main\napp.run = lambda _: exec(%r)\nmain()"
    catching = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(environment, "-c", script % (catching + CLUSTER), **pipes) as front:

        def has_agents():
            with contextlib.suppress(psutil.Error):
                return any(len(it.children()) > 1 for it in family(front))

        wait_until(has_agents, 240) if is_starting else front.stdout.readline()
        everyone = family(front)
        front.send_signal(number)
        assert front.wait(60) == status
        wait_until(lambda: all(map(is_gone, everyone)), 30)  # by themselves they take a minute


@pytest.fixture
def deployment():
    with warnings.catch_warnings(action="ignore"):
        from forerun.replicas import deployment  # not while tests are collected, since Ray is slow

    return deployment


@pytest.mark.parametrize(
    ("pids", "outcome"),
    [
        ([[None, None]] * 50 + [[7, 8]] * 9000, contextlib.nullcontext()),  # a slow download
        ([[7, 8]] * 9000 + [[7, None]] * 50, contextlib.nullcontext()),  # and then a second try
        ([[7, None]] * 70, pytest.raises(ForerunError, match=r"room for 1 of 2 .* 3 CPU .* free")),
    ],
)
def test_only_a_replica_with_no_room_times_out(deployment, monkeypatch, pids, outcome):
    """Each poll takes a second."""
    seconds = []

    def details():
        now = pids[len(seconds)] if len(seconds) < len(pids) else None
        replicas = {"replicas": [{"pid": pid} for pid in now or ()]}
        status = "DEPLOYING" if now else "RUNNING"
        return {"applications": {"a": {"status": status, "deployments": {"d": replicas}}}}

    clock = SimpleNamespace(monotonic=seconds.__len__, sleep=seconds.append)
    monkeypatch.setattr(deployment, "time", clock)
    monkeypatch.setattr(deployment, "_get_global_client", lambda: Mock(get_serve_details=details))
    monkeypatch.setattr(deployment.ray, "available_resources", lambda: {"CPU": 3.0})
    with outcome:
        deployment._await_start("a", 2, {"num_cpus": 4, "num_gpus": 0}, is_private=False)


def test_replicas_that_are_gone_are_told_from_a_failed_broadcast(deployment):
    def reports(*answers, failure=None):
        response = Mock(results=Mock(return_value=answers, side_effect=failure))
        return deployment.Deployment(Mock(broadcast=lambda _: response), 0).reports()

    died, answer = deployment.ActorDiedError(), ForerunError("a report")
    assert reports(died, died) == reports(failure=deployment.DeploymentUnavailableError("d")) == []
    assert reports(TimeoutError(), answer, died) == [answer]
    for answers, failure in [((), TimeoutError()), ((died, TimeoutError()), None)]:
        with pytest.raises(TimeoutError):
            reports(*answers, failure=failure)


def test_replicas_share_the_cpus_that_are_free(deployment, monkeypatch):
    nodes = [{"Alive": True, "Resources": {"CPU": 64.0}}]
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    monkeypatch.setattr("ray._private.state.available_resources_per_node", lambda: {0: {"CPU": 9}})
    shares = deployment.cluster.share_out(EngineConfig(model="m"), 2, is_private=False)
    assert shares == (4, {"num_cpus": 4, "num_gpus": 0})


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0", "torch:cuda", "example:3"])
def test_devices_that_replicas_take(device):
    check_device(device)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve M --ray-address auto", "needs --replicas"),
        ("serve M --replicas 0", "--replicas"),
        ("serve M --replicas 2 --ray-address local", "must name a cluster"),
        ("serve M --replicas 2 --ray-address ray://127.0.0.1:10001", "no URL"),
        ("serve M --port 0 --replicas 2 --device cuda:1", "use --device cuda, and CUDA_VISIBLE"),
        ("generate M --input /dev/null --replicas 1 --device torch:cuda:2", "--device torch:cuda,"),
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
