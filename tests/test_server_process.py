"""`forerun serve` as a supervisor sees it: signals, exit statuses and the limit on open files."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys

import pytest

from live_server import COMPLETIONS, PATIENCE, SHORT

HALF_SENT = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\nExpect: 100-continue\r\n\r\n"
FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"


class Process:
    def __init__(self, popen, stack):
        self.popen, self._stack = popen, stack
        self.address = "127.0.0.1", int(re.search(r":(\d+)/v1", popen.stderr.readline())[1])

    def connect(self):
        return self._stack.enter_context(socket.create_connection(self.address, PATIENCE))

    def begin_a_body(self):
        (connection := self.connect()).sendall(HALF_SENT)
        assert b" 100 " in connection.recv(99)
        connection.sendall(b"{")

    def status_of(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(*self.address)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return connection.getresponse().status

    def ending(self):
        _, log = self.popen.communicate(timeout=PATIENCE)
        return self.popen.returncode, log


@pytest.fixture
def start(tiny):
    def started(setup):
        program = f"{setup}\nimport runpy; runpy.run_module('forerun', run_name='__main__')"
        command = [sys.executable, "-c", program, "serve", tiny, "--port", "0", "--threads", "1"]
        popen = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(popen.kill)
        return Process(popen, stack)

    with contextlib.ExitStack() as stack:
        yield started


def test_a_half_sent_body_holds_up_the_shutdown_only_briefly(start):
    server = start("from forerun.server import limits; limits.SHUTDOWN_SECONDS = 0.2")
    server.begin_a_body()
    server.popen.send_signal(signal.SIGTERM)
    status, log = server.ending()
    assert status == 0 and "held up the shutdown" in log and "Traceback" not in log


def test_a_second_sigterm_ends_it(start):
    server = start("from forerun.server import limits; limits.SHUTDOWN_SECONDS = 999")
    idle = server.connect()
    server.begin_a_body()
    server.popen.send_signal(signal.SIGTERM)
    assert idle.recv(1) == b""
    server.popen.send_signal(signal.SIGTERM)
    assert server.ending()[0] in (-signal.SIGTERM, 128 + signal.SIGTERM)


def test_an_engine_that_cannot_go_on_ends_the_process(start):
    server = start("from forerun.engine.engine import Engine; Engine.step = lambda _: 1 / 0")
    assert server.status_of(COMPLETIONS, SHORT[COMPLETIONS]) == 500
    status, log = server.ending()
    assert status == 1 and "error: the engine stopped: ZeroDivisionError" in log


def test_idle_connections_beyond_the_limit_on_files_give_way(start):
    server = start(FEW_FILES)
    for _ in range(200):
        server.connect()
    assert server.status_of("/health") == 200
    assert server.status_of(COMPLETIONS, SHORT[COMPLETIONS] | {"guided_regex": "a+"}) == 200
    server.popen.send_signal(signal.SIGTERM)
    status, log = server.ending()
    assert status == 0 and log.count("raise `ulimit -n`") >= 1
