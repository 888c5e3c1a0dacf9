"""A real server on 127.0.0.1, in a thread, so that tests can also look at its engine."""

import contextlib
import dataclasses
import http.client
import itertools
import json
import socket
import threading
import time
import warnings
from typing import NamedTuple

import openai

from forerun.config import EngineConfig
from forerun.engine.loading import load_engine
from forerun.engine.request import InputProcessor
from forerun.server.app import create_app
from forerun.server.listening import Server, listen, url_of
from forerun.server.service import Service

MODEL = "tiny"
HELLO = [{"role": "user", "content": "Why is the sky blue?"}]
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"
SHORT = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    COMPLETIONS: {"prompt": "The sky", "max_tokens": 2},
    RESPONSES: {"input": "Why?", "max_output_tokens": 2},
}
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
# A short template in Qwen's manner, with tools and thinking.
HERMES = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}"
    "{{ turn.content }}{% for call in turn.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# The same with calls in the XML form, and a thought that the prompt opens.
XML = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "<think>{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'  # for HERMES
PATIENCE = 60  # only a test that fails waits so long


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text, parse_constant=_not_json)

    @property
    def events(self):
        lines = [line[6:] for line in self.text.splitlines() if line.startswith("data: ")]
        return [json.loads(line, parse_constant=_not_json) for line in lines if line != "[DONE]"]


def _not_json(word):
    raise AssertionError(f"{word} is not JSON")


class Served:
    def __init__(self, listener, service, processor, server, api_key):
        self.address = listener.getsockname()
        self.url = url_of(listener)
        self.service, self.engine = service, service.engine
        self.processor, self.server = processor, server
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key or "unused",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model=MODEL, messages=messages, **options)

    def complete(self, prompt="The sky", **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(model=MODEL, prompt=prompt, **options)

    def respond(self, input="Why?", **options):
        return self.client.responses.create(model=MODEL, input=input, **options)

    def send(self, path, body=None, headers=None, method=None):
        """Sends what the openai package would not. A dict becomes JSON."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        with contextlib.closing(connection):
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())

    def start(self, path, body, length=None, headers=""):
        """A connection that has sent its request and reads nothing."""
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(self.address)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(data)}\r\n"
        connection.sendall(f"{head}{headers}\r\n".encode() + data)
        return connection

    def finish(self, connection):
        """Reads the answer on a connection from `start`."""
        response = http.client.HTTPResponse(connection)
        response.begin()
        return Answer(response.status, response.headers, response.read().decode())

    @property
    def open_streams(self):
        return set(self.service._streams.values())

    def is_idle(self):
        gauges = self.service.gauges()
        return not (gauges.running or gauges.waiting or gauges.pages_held or self.engine._requests)


@contextlib.contextmanager
def serve(
    model,
    *,
    max_queued=256,
    api_key=None,
    origins=(),
    aliases=(),
    chat_template=None,
    defaults=None,
    **options,
):
    config = EngineConfig(model=model, **{"threads": 1, "kv_cache_tokens": 16384, **options})
    engine, processor = load_engine(config, None, chat_template)
    processor = processor.with_defaults(defaults) if defaults else processor
    with listen("127.0.0.1", 0) as listener:
        # Connections inherit this, so a reader that stalls fills its socket soon.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        service = Service(engine, max_queued)
        server = Server(create_app(service, processor, MODEL, api_key, origins, aliases))
        served = Served(listener, service, processor, server, api_key)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with served.client:
                yield served
        finally:
            server.stop()
            thread.join(PATIENCE)
            service.close()
    assert not thread.is_alive()


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


@contextlib.contextmanager
def held(served):
    """Stops the engine before each step. The function that it yields lets so many run."""
    permits, step = threading.Semaphore(0), served.engine.step

    def gated_step():
        permits.acquire()
        return step()

    def run(steps):
        goal = served.service.gauges().steps + steps
        permits.release(steps)
        wait_until(lambda: served.service.gauges().steps >= goal or served.is_idle())

    served.engine.step = gated_step
    try:
        yield run
    finally:
        del served.engine.step
        permits.release()


def dictate(monkeypatch, *texts):
    """Makes the replies be `texts`, which a random model would never write. The last repeats."""
    prepare, script = InputProcessor.prepare, itertools.chain(texts, itertools.repeat(texts[-1]))

    def dictated(self, prompt, params, *rest, **named):
        params = dataclasses.replace(params, structured_outputs={"choice": [next(script)]})
        return prepare(self, prompt, params, *rest, **named)

    monkeypatch.setattr(InputProcessor, "prepare", dictated)


def prompts_seen(monkeypatch):
    """The list to which each prompt's text is added, after the template."""
    seen, encode = [], InputProcessor.encode

    def watched(self, text, add_special_tokens):
        seen.append(text)
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(InputProcessor, "encode", watched)
    return seen
