"""Command lines that were written for vLLM, FastDeploy and llama.cpp."""

import collections
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import openai
import pytest
import typer.main

from forerun import LLM, ModelError, SamplingParams
from forerun.cli import app, pasted, serve
from forerun.config import EngineConfig
from forerun.config.defaults import Defaults
from forerun.config.foreign.table import TABLE
from forerun.config.foreign.translation import entries
from live_server import HELLO, HERMES, prompts_seen

COMMAND_SECTIONS = "vLLM and FastDeploy", "llama.cpp", "own", "serve"
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
Read = collections.namedtuple("Read", "config defaults arguments notices")


@pytest.fixture
def read(forerun, monkeypatch):
    """Runs `serve` up to where it would load the model."""
    seen, rewrite = [], pasted.rewrite

    def load(config, *_):
        seen.append(config)
        raise ModelError("loading")

    monkeypatch.setattr(serve, "_one_engine", load)
    monkeypatch.setattr(pasted, "rewrite", lambda *it: seen.append(rewrite(*it)) or seen[-1])
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(line):
        *notices, last = forerun("serve", "--port", 0, *shlex.split(line)).err
        assert last == "error: loading"
        return Read(seen[-1], seen[-2].defaults, seen[-2].arguments, notices)

    return run


def config(model="o/m", **options):
    return EngineConfig(model=model, **options)


def drafting(**keys):
    return config(speculative_config=keys)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model o/m --max-model-len 8k", config(max_model_len=8000)),
        ("o/m --max_model_len=32K --max_num_seqs 3", config(max_model_len=32768, max_num_seqs=3)),
        ("o/m --max-model-len 9 --max-model-len auto", config()),
        ("o/m --max-model-len -1 --threads -1 --tokenizer o/m -q None", config()),
        ("o/m --max-num-batched-tokens 1.5k", config(max_num_batched_tokens=1500)),
        ("o/m --quantization WINT4", config(quantization="int4")),
        ("o/m --disable-prefix-caching", config(enable_prefix_caching=False)),
        ("o/m --no_enable_prefix_caching", config(enable_prefix_caching=False)),
        (
            """o/m --speculative-config '{"method": "ernie_mtp", "model": "h",
            "quantization": "WINT4", "draft_tensor_parallel_size": 1}'""",
            drafting(method="mtp", model="h", quantization="int4"),
        ),
        (
            "o/m -sc.method ngram_gpu -sc.prompt_lookup_max=3 --spec-tokens 5",
            drafting(method="ngram", max_ngram_size=3, num_speculative_tokens=5),
        ),
        (
            f"o/m --rope-scaling '{json.dumps(YARN)}' --hf-overrides.a.b 1 --hf-overrides.a.c x",
            config(hf_overrides={"rope_scaling": YARN, "a": {"b": 1, "c": "x"}}),
        ),
        (
            "-m o/m --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768",
            config(hf_overrides={"rope_scaling": YARN}),
        ),
        (
            "-m m.gguf -c 4096 -t 3 -ub 64",
            config("m.gguf", max_model_len=4096, threads=3, max_num_batched_tokens=64),
        ),
        ("-m o/m -c 4096 -np 4", config(max_model_len=1024, max_num_seqs=4)),
        ("-m o/m -c 4096 -np 4 -kvu", config(max_model_len=4096, max_num_seqs=4)),
        ("-m o/m -c 0 -np -1 -fa -ngl 99 -fa on -O3", config()),
        ("-hf o/m", config("o/m:Q4_K_M")),
        (
            "-hf o/m:Q8_0 -ctk f32 -dev CUDA0",
            config("o/m:Q8_0", kv_cache_dtype="float32", device="cuda"),
        ),
        ("-hff f.gguf -hf o/m", config("o/m:f.gguf")),
        (
            "-mu https://huggingface.co/o/m/resolve/v1/f.gguf?download=true",
            config("o/m:f.gguf", revision="v1"),
        ),
        ("-m o/m -md d.gguf --draft-max 100", drafting(model="d.gguf", num_speculative_tokens=63)),
        ("-m o/m -md d.gguf --draft 16", drafting(model="d.gguf", num_speculative_tokens=16)),
        ("o/m --draft o/d", drafting(model="o/d")),
        ("-m o/m --spec-type draft-mtp", drafting(method="mtp")),
        ("-m o/m --spec-type draft-mtp,ngram-mod", config()),
    ],
)
def test_flags_that_are_honoured(read, line, expected):
    assert read(line).config == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--seed 7 --generation-config vllm", Defaults(seed=7, neutral_sampling=True)),
        ("-s -1 -n -1", Defaults()),
        (
            "--temp 0.6 --top-k 20 --min-p 0 --presence-penalty 1.5 -n 99",
            Defaults(
                sampling={"temperature": 0.6, "top_k": 20, "min_p": 0, "presence_penalty": 1.5},
                max_tokens=99,
            ),
        ),
        (
            """--override-generation-config '{"top_p": 0.5, "max_new_tokens": 9}'""",
            Defaults(sampling={"top_p": 0.5}, max_new_tokens=9),
        ),
        (
            """--default-chat-template-kwargs '{"a": 1}' --reasoning off --reasoning-budget 8""",
            Defaults(
                chat_template_kwargs={"a": 1},
                thinking=False,
                sampling={"thinking_token_budget": 8},
            ),
        ),
    ],
)
def test_defaults_for_requests(read, line, expected):
    assert read(f"o/m {line}").defaults == expected


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("o/m --served-model-name a b", "ab"),
        ("--served-model-name a b --model o/m", "ab"),
        ("-m o/m --alias a,b", "ab"),
        # As release 0.1.0 read these two.
        ("--served-model-name a o/m", "a"),
        ("--api-key k --served-model-name a --served-model-name b o/m", "b"),
    ],
)
def test_served_names_leave_the_model_its_word(read, line, names):
    found = read(line)
    assert found.config.model == "o/m"
    assert re.findall(r"--served-model-name=(\w+)", " ".join(found.arguments)) == list(names)


def test_what_changes_nothing_gets_one_notice_for_each_reason_and_shows_no_value(read):
    found = read(
        """--model o/m --dtype auto --trust-remote-code --tensor-parallel-size 1 --enforce-eager
        --swap-space 4 --enable-auto-tool-choice --tool-call-parser hermes
        --reasoning-parser qwen3 --scheduler-password sesame --disable-log-requests --jinja
        --no-context-shift --cudagraph-capture-sizes 1 2 4 --lm_head-fp32"""
    )
    assert found.config == config()
    named = [flag for it in found.notices for flag in it.partition(":")[0].split()[1:]]
    assert len(named) == 14 and len(found.notices) == 8
    assert "sesame" not in str(found.notices)
    assert any("--swap-space" in it and "--kv-cache-tokens" in it for it in found.notices)
    assert read("o/m --gpu-memory-utilization 0.9").config == config(gpu_memory_utilization=0.9)


@pytest.mark.parametrize("name", ["awq", "gptq_marlin", "fp8", "compressed-tensors", "modelopt"])
def test_the_name_of_a_stored_format_gets_a_notice(read, name):
    found = read(f"--model o/m --quantization {name}")
    assert found.config == config()
    assert "a checkpoint says how it is quantized" in found.notices[0]


@pytest.mark.parametrize(
    "flags", ["--kv-cache-dtype fp8", "--kv-cache-dtype q8_0", "-ctk q8_0 -ctv q8_0", "-ctk q8_0"]
)
def test_other_8_bit_caches_become_int8_with_a_notice(read, flags):
    found = read(f"o/m {flags}")
    assert found.config == config(kv_cache_dtype="int8")
    [notice] = found.notices
    assert flags.split()[0] in notice and "both cached in int8" in notice


def test_every_refusal_comes_at_once_and_names_what_to_use(forerun):
    refused = [
        ("-tp 2", "--replicas"),
        ("--quantization bitsandbytes", "int4"),
        ("--kv-cache-dtype nvfp4", "int8"),
        ("--lora-modules a=b c=d", "merge"),
        ("--ssl-keyfile k", "reverse proxy"),
        ("--no-jinja", "--chat-template"),
        ("--mirostat 2", "--top-p"),
        ("--ignore-eos", "in each request"),
        ("--temp -1", "from 0"),
        ("--tokenizer other", "folder"),
        ("--api-key sesame barley", "one key"),
        ("--hf-overrides {", "not valid JSON"),
        ("--max-model-lenght=1", "--max-model-len'"),
        ("""--speculative-config '{"method":"medusa"}'""", "eagle3"),
        ("-hf o/other -m o/m", "twice"),
        ("--revision", "needs a value"),
    ]
    ran = forerun("serve", "--dtype", "auto", *shlex.split(" ".join(it for it, _ in refused)))
    assert (ran.status, len(ran.err)) == (2, len(refused))
    for given, advice in refused:
        flag = "-m:" if given.startswith("-hf") else re.split("[ =]", given)[0]
        assert any(flag in line and advice in line for line in ran.err), given
    assert "sesame" not in str(ran.err)


def test_the_hubs_flags_become_its_variables(read):
    read("o/m --hf-token sesame --download-dir /d --offline")
    assert [os.environ[f"HF_{it}"] for it in ("TOKEN", "HUB_CACHE", "HUB_OFFLINE")] == [
        "sesame",
        "/d",
        "1",
    ]


def test_a_key_may_come_from_a_file(read, tmp_path):
    (path := tmp_path / "keys").write_text("# ours\nsesame\n\n")
    assert "--api-key=sesame" in read(f"o/m --api-key-file {path}").arguments


def test_a_yaml_file_gives_flags_that_the_line_overrides(read, tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "model: o/m\nmax_model_len: 8k\nmax-num-seqs: 5\nenable_prefix_caching: false\n"
        "enable-lora: false\nserved-model-name: [a, b]\nspeculative_config: {method: ngram}\n"
    )
    usual = {"enable_prefix_caching": False, "speculative_config": {"method": "ngram"}}
    assert read(f"--config {path}").config == config(max_model_len=8000, max_num_seqs=5, **usual)
    found = read(f"o/n --max-num-seqs 2 -c 0 --max-model-len 7 --config={path}")
    assert found.config == config("o/n", max_model_len=7, max_num_seqs=2, **usual)
    assert "--served-model-name=b" in found.arguments


@pytest.mark.parametrize(
    ("text", "cause"), [("a: [", "not YAML"), ("- a", "a mapping"), (None, "No such")]
)
def test_a_bad_yaml_file(forerun, tmp_path, text, cause):
    if text:
        (tmp_path / "c.yaml").write_text(text)
    status, _, [line] = forerun("serve", "o/m", "--config", tmp_path / "c.yaml")
    assert status == 2 and line.startswith("error: --config: ") and cause in line


def test_no_name_has_two_rules():
    for sections in COMMAND_SECTIONS[:3], *([it] for it in TABLE):
        rows = [row for it in sections for row in TABLE[it]]
        assert len(entries(*sections)) == sum(len(names.split()) for names, _ in rows)


@pytest.mark.parametrize("command", ["serve", "generate"])
@pytest.mark.parametrize("ending", ["=", "=0", "=-1", "=x", "=true", "=[1]", "=1e999", ".a=1"])
def test_any_value_is_read_or_refused_by_name(monkeypatch, command, ending):
    monkeypatch.setattr(os, "environ", {})
    root = typer.main.get_command(app.app)
    for name in entries(*COMMAND_SECTIONS):
        try:
            line, _ = app._rewritten(root, [command, "m", name + ending])
            assert all(isinstance(it, str) for it in line)
        except pasted.Refused as refused:
            assert name[:20] in str(refused.args[0]) or "speculative_config" in str(refused.args[0])


def test_help_leaves_them_out(forerun):
    ran = forerun("serve", "--dtype", "auto", "-tp", "2", "--help")
    assert ran.status == 0 and "--max-model-len" in ran.out
    assert not {*ran.out.split()} & {"--dtype", "--seed", "--alias", "--model", "--config"}


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("pasted") / "thinker")
    (folder / "chat_template.jinja").write_text(HERMES)
    return folder


def test_a_pasted_line_serves(thinker):
    line = """--port 0 -t 1 -c 256 --alias a,b --jinja -ngl 99 --seed 5 --temp 2 -n 6
        --presence-penalty -2 --chat-template-kwargs {"enable_thinking":false}"""
    command = [sys.executable, "-m", "forerun", "serve", "-m", thinker, *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(it for it in process.stderr if "serving a at" in it).split()[-1]
            with openai.DefaultHttpxClient(base_url=url, trust_env=False, timeout=60) as client:
                cards = client.get("/models").json()["data"]
                body = {
                    "model": "b",
                    "messages": HELLO,
                    "ignore_eos": True,
                    "return_token_ids": True,
                }
                replies = [client.post("/chat/completions", json=body).json() for _ in range(2)]
        finally:
            process.kill()
    assert [(it["id"], it["max_model_len"]) for it in cards] == [("a", 256), ("b", 256)]
    params = SamplingParams(temperature=2, presence_penalty=-2, max_tokens=6, ignore_eos=True)
    results = LLM(thinker, seed=5, threads=1).chat(
        [HELLO] * 2, params, chat_template_kwargs={"enable_thinking": False}
    )
    ids = [it["choices"][0]["token_ids"] for it in replies]
    assert ids == [it.outputs[0].token_ids for it in results] and ids[0] != ids[1]


def test_generate_takes_them_too(forerun, tiny):
    ours = forerun("generate", tiny, "hi", "--temperature", 2, "--seed", 3, "--max-tokens", 5)
    theirs = forerun("generate", "-m", tiny, "hi", "--temp", 2, "-s", 3, "-n", 5, "-ngl", 0)
    assert (theirs.status, theirs.out) == (0, ours.out) and "-ngl" in theirs.err[0]


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_the_switch_for_thinking(forerun, thinker, tiny, monkeypatch, command):
    prompts = prompts_seen(monkeypatch)
    for flags in [], ["--thinking"], ["--no-thinking"]:
        ran = forerun(command, thinker, "--max-tokens", 1, *flags, stdin=b"hi\n")
        assert (ran.status, len(ran.err)) == (0, 1)
    assert [it.endswith("<think></think>") for it in prompts] == [False, False, True]
    ran = forerun(command, tiny, "--max-tokens", 1, "--no-thinking", stdin=b"hi\n")
    assert "no switch" in ran.err[0] and "--thinking-token-budget" in ran.err[0]


def test_thinking_needs_the_template(forerun):
    status, _, [line] = forerun("generate", "o/m", "hi", "--raw", "--no-thinking")
    assert status == 2 and "--raw" in line


@pytest.mark.parametrize("command", [["generate"], ["chat"], ["serve", "--port", 0]])
def test_a_name_of_ollamas(forerun, command):
    status, _, [line] = forerun(*command, "llama3.2:3b", stdin=b"hi")
    assert status == 1 and "ollama show --modelfile llama3.2:3b" in line and "owner/" in line
