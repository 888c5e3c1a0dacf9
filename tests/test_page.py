"""The chat page in headless Chromium, against a real server and against one that is scripted."""

import json
import queue
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from forerun.server.page import response
from live_server import HERMES, MODEL, PATIENCE, dictate, serve

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
PREFIX = "/behind/a/proxy"
DONE = b"data: [DONE]\n\n"

expect.set_options(timeout=PATIENCE * 1000)


def chunk(text="", drafter=None, field="content", finish=None):
    choice = {"delta": {field: text}, "finish_reason": finish, "token_drafters": [drafter]}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n".encode()


def ending():
    return chunk(finish="stop") + DONE


class Scripted(ThreadingHTTPServer):
    """Sends each reply from a queue: bytes, pauses in seconds, and None to hang up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ScriptedHandler)
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.replies, self.bodies = queue.SimpleQueue(), []

    def says(self, *steps, ends=True):
        """Unless the reply `ends`, the function that this returns adds to it."""
        reply = queue.SimpleQueue()

        def add(*more):
            for step in more:
                reply.put(step)

        add(*steps, *([ending(), None] if ends else []))
        self.replies.put(reply)
        return add


class ScriptedHandler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path == f"{PREFIX}/v1/models":
            self.begin(200, {})
            self.wfile.write(b'{"data": [{"id": "scripted"}]}')
        else:
            self.begin(200 if self.path.rstrip("/") == PREFIX else 404, response().headers)
            self.wfile.write(response().body)

    def do_POST(self):
        assert self.path == f"{PREFIX}/v1/chat/completions"
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply = self.server.replies.get(timeout=PATIENCE)
        self.begin(200, {"Content-Type": "text/event-stream"})
        self.wfile.write(b'data: {"choices": [{"delta": {"role": "assistant"}}]}\n\n: waiting\n\n')
        while (step := reply.get(timeout=PATIENCE)) is not None:
            self.wfile.write(step) if isinstance(step, bytes) else time.sleep(step)

    def begin(self, status, headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if not (path := next(found, None)):
        pytest.skip("the page's tests need chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def page(tab):
    """One tab serves every test, since a new one takes longer than most of them."""
    faults = []

    def note_fault(error):
        faults.append(error)

    def note_refusal(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    tab.on("pageerror", note_fault)
    tab.on("console", note_refusal)
    yield tab
    tab.remove_listener("pageerror", note_fault)
    tab.remove_listener("console", note_refusal)
    assert not faults


@pytest.fixture
def script(page):
    with Scripted() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            page.goto(server.url + "/")
            expect(page.locator("#model")).to_have_text("scripted")
            yield server
        finally:
            server.shutdown()


def send(page, text="Why?"):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def idle(page):
    page.get_by_role("button", name="Send").wait_for()


def ask(page, text="Why?"):
    send(page, text)
    idle(page)
    return page.locator(".content").last


def replay(page):
    page.get_by_role("button", name="Replay with no drafts").press("Enter")
    idle(page)
    return page.locator(".verdict").last.inner_text()


def html(content):
    return content.inner_html().replace(' target="_blank" rel="noopener noreferrer"', "")


def test_the_document_allows_only_itself():
    headers = response().headers
    policy = dict(part.split(" ", 1) for part in headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["connect-src"] == "'self'"
    for kind in ("script-src", "style-src"):
        assert policy[kind].startswith("'sha256-") and " " not in policy[kind]
    assert headers["x-content-type-options"] == "nosniff"


def test_a_real_server_with_a_key(page, tiny, monkeypatch):
    with serve(tiny, chat_template=HERMES, api_key="sésame", max_model_len=256) as served:
        page.goto(served.url)
        key = page.get_by_label("API key")
        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
        key.fill("sésame")
        key.press("Enter")
        expect(page.locator("#model")).to_have_text(MODEL)
        page.reload()
        expect(page.locator("#model")).to_have_text(MODEL)
        assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]

        ask(page, "Too long. " * 300)
        assert "does not fit the model's context" in page.get_by_role("alert").inner_text()
        assert page.get_by_label("Message").input_value() == "Too long. " * 300

        with monkeypatch.context() as patch:
            dictate(patch, "<think>Hm.</think>It is **blue** 🙂")
            content = ask(page)
        assert content.inner_text() == "It is blue 🙂"
        assert content.locator("strong").inner_text() == "blue"
        assert page.locator(".thinking").is_visible()
        assert not page.get_by_role("alert").inner_text()

        page.get_by_role("button", name="New chat").press("Enter")
        ask(page)  # sampled, so only the seed makes the replay agree
        assert replay(page).startswith("Identical text.")


def test_a_model_with_no_chat_template(page, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    with serve(folder) as served:
        page.goto(served.url)
        ask(page)
        assert "This model has no chat template" in page.get_by_role("alert").inner_text()
    ask(page)
    assert "cannot be reached" in page.get_by_role("alert").inner_text()


MARKDOWN = {
    " a\n    b\r\n\r\nc": "<p>a\n    b</p><p>c</p>",
    "# A #\n#b\n\nC\n---\n***": "<h2>A</h2><p>#b</p><h3>C</h3><hr>",
    "*a* __b__ ~~c~~ **d *e***": (
        "<p><em>a</em> <strong>b</strong> <del>c</del> <strong>d <em>e</em></strong></p>"
    ),
    r"a_b_c 2*3*4 a * b \*c\* **open `x": "<p>a_b_c 2*3*4 a * b *c* **open `x</p>",
    "`*a*` `` `b` ``": "<p><code>*a*</code> <code>`b`</code></p>",
    "````md\n```\n# a\n````\n\n    b\n\n~~~\nopen": (
        "<pre><code>```\n# a</code></pre><pre><code>b</code></pre><pre><code>open</code></pre>"
    ),
    "3. a\n  - b\n    - c\n\n4. d\n   ```\n   e\n   ```\nf": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li></ul></li>'
        "<li><p>d</p><pre><code>e</code></pre></li></ol><p>f</p>"
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "a | b\n-|-:\n| *c* | \\| |": (
        '<div class="wide"><table><thead><tr><th class="left">a</th><th class="right">b</th></tr>'
        '</thead><tbody><tr><td class="left"><em>c</em></td><td class="right">|</td></tr></tbody>'
        "</table></div>"
    ),
    '[*a*](https://a.test/(b) "c") (http://a.test/_b_/c). <mailto:a@a.test>': (
        '<p><a href="https://a.test/(b)" title="https://a.test/(b)"><em>a</em></a> '
        '(<a href="http://a.test/_b_/c" title="http://a.test/_b_/c">http://a.test/_b_/c</a>). '
        '<a href="mailto:a@a.test" title="mailto:a@a.test">mailto:a@a.test</a></p>'
    ),
}


def test_markdown(page, script):
    for source, expected in MARKDOWN.items():
        script.says(*map(chunk, source))
        assert html(ask(page)) == expected


def test_drawing_as_it_streams_ends_as_drawing_at_once(page, script):
    source = "\n\n".join(reversed([it for it in MARKDOWN if "~~~" not in it]))
    script.says(chunk(source))
    expected = html(ask(page))
    script.says(*(step for letter in source for step in (chunk(letter), 0.005)))
    assert html(ask(page)) == expected


def test_text_is_only_text(page, script):
    requests = []
    page.on("request", note := lambda request: requests.append(request.url))
    markup = "<img src=x> <script>document.title = 1</script> &amp; [a](javascript:0) [b](/c)"
    script.says(chunk(f"{markup} ![picture]({script.url}/picture.png)"))
    content = ask(page, markup)
    page.remove_listener("request", note)
    assert content.inner_text() == f"{markup} picture"
    assert page.get_by_label("You").inner_text() == markup
    assert content.locator("a").all_inner_texts() == ["picture"]
    assert page.locator("#turns :is(img, script)").count() == 0
    assert requests == [f"{script.url}/v1/chat/completions"]


def test_pathological_markdown_is_drawn_to_its_end(page, script):
    units = ["*a ", "[", "[a](", "> ", "- ", "`a`` ", "#", " ", "|", "<http:", "http://["]
    sources = [unit * (60_000 // len(unit)) + "x" for unit in units]
    sources += ["*a " * 10_000 + "a* " * 10_000, "|a" * 999 + "\n" + "|-" * 999 + "\n|" * 999]
    script.says(chunk("\n\n.\n\n".join(sources) + "\n\nThe end"))
    assert ask(page).locator("> p").last.text_content() == "The end"


def test_colours_survive_markdown_and_have_a_legend(page, script):
    tokens = [("- **a", "ngram"), ("b**", None), ("", "ngram"), ("\n  ```\n  é", "novel")]
    stream = b"".join(chunk(*token) for token in tokens)
    cut = stream.index("é".encode()) + 1
    script.says(stream[:cut], 0.05, stream[cut:])
    content = ask(page)
    assert content.locator("li strong [data-drafter=ngram]").inner_text() == "a"
    assert content.locator("li pre [data-drafter=novel]").inner_text() == "é"
    assert content.locator("[data-drafter]").count() == 2
    shares = page.locator(".legend li").all_inner_texts()
    assert shares == ["ngram 40%", "novel 20%", "not drafted 40%"]


def test_thinking_is_folded_and_a_reply_streams(page, script):
    more = script.says(chunk("Let me *see*", "suffix", "reasoning_content"), ends=False)
    send(page)
    thinking = page.locator(".thinking")
    expect(thinking).to_have_text("Thinking")
    thinking.locator("summary").press("Enter")
    expect(thinking.locator("em [data-drafter=suffix]")).to_have_text("see")
    more(chunk("Blue"))
    expect(page.locator(".content")).to_have_text("Blue")
    more(chunk(".", finish="length"), DONE, None)
    idle(page)
    assert page.locator(".speed").inner_text().endswith("3 tokens")
    assert page.get_by_role("status").inner_text().startswith("Cut off at the length limit.")


def test_a_replay_is_compared_from_its_first_token(page, script):
    def run(start, shown, wait, pause, last="b"):
        """The first token takes `wait` milliseconds by the page's clock, and the last `pause`."""
        more = script.says(ends=False)
        start()
        page.evaluate("wait => { now += wait }", wait)
        more(chunk("a", "ngram"))
        expect(shown).to_contain_text(re.compile("1 token|1 of 3"))
        page.evaluate("pause => { now += pause }", pause)
        more(chunk(last), ending(), None)
        idle(page)
        return shown.inner_text()

    page.evaluate("() => { window.now = 0; performance.now = () => now }")
    again = page.get_by_role("button", name="Replay").click, page.locator(".verdict")
    assert run(lambda: send(page), page.locator(".speed"), 9000, 400) == "5.0 tokens/s · 3 tokens"
    assert run(*again, 0, 1200) == "Identical text. It took 3.0\xd7 as long with no drafts."
    assert "as long with no drafts" in page.get_by_role("status").inner_text()
    assert script.bodies[1] == script.bodies[0] | {"speculate": False}
    assert run(*again, 9000, 300) == "Identical text. It was not slower with no drafts."
    assert run(*again, 0, 0, last="bc") == "The text differs, from character 3."
    assert page.locator(".other pre").text_content() == "abc"


def test_a_replay_has_the_temperature_of_its_reply(page, script):
    for _ in range(3):
        script.says(chunk("a"))
    ask(page)
    page.get_by_label("Temperature").select_option("0")
    ask(page)
    page.get_by_label("Temperature").select_option("1")
    replay(page)
    assert [body.get("temperature", "unset") for body in script.bodies] == ["unset", 0, 0]


def test_a_stopped_reply_is_kept_and_replayed_as_far_as_it_went(page, script):
    more = script.says(chunk("a"), chunk("b"), ends=False)
    send(page, "One")
    expect(page.locator(".content")).to_have_text("ab")
    page.keyboard.press("Escape")
    idle(page)
    more(None)
    assert page.locator(".note").inner_text() == "Stopped."
    script.says(b"".join(map(chunk, "abc")) + ending(), None, ends=False)
    assert replay(page).startswith("Identical text.")
    script.says(chunk("d"))
    ask(page, "Two")
    assert [turn["content"] for turn in script.bodies[2]["messages"]] == ["One", "ab", "Two"]
    assert script.bodies[2]["seed"] != script.bodies[0]["seed"]


def test_a_new_chat_drops_a_reply_in_progress(page, script):
    page.goto(script.url)  # with no last slash
    more = script.says(chunk("a"), ends=False)
    send(page)
    expect(page.locator(".content")).to_have_text("a")
    page.get_by_role("button", name="New chat").press("Enter")
    more(None)
    script.says(chunk("b"))
    for key in ("x", "Shift+Enter", "y", "Enter"):
        page.keyboard.press(key)
    idle(page)
    assert page.locator(".content").all_inner_texts() == ["b"]
    assert script.bodies[1]["messages"] == [{"role": "user", "content": "x\ny"}]


@pytest.mark.parametrize(
    ("last", "error"),
    [(b"", "connection to the server was lost"), (b'data: {"error": {"message": "x"}}\n\n', "x")],
)
def test_a_reply_that_breaks_says_so(page, script, last, error):
    script.says(chunk("a"), last, None, ends=False)
    assert ask(page).inner_text() == "a"
    assert error in page.get_by_role("alert").inner_text()
    assert page.locator(".note").inner_text() == "Interrupted."


def test_a_phone_needs_no_sideways_scrolling(browser, script):
    size = {"width": 320, "height": 600}
    with browser.new_context(viewport=size, is_mobile=True, has_touch=True) as context:
        phone = context.new_page()
        phone.goto(script.url)
        wide = "w" * 200
        script.says(chunk(f"{wide}\n```\n{wide}\n```\n|{wide}|\n|-|\n" + "\n- a" * 50))
        phone.get_by_label("Message").fill(wide)
        phone.get_by_role("button", name="Send").tap()
        expect(phone.get_by_role("button", name="Replay")).to_be_in_viewport(ratio=1)
        for box in ("html", "#scroller"):
            assert phone.locator(box).evaluate("box => box.scrollWidth") == size["width"]
        phone.get_by_role("button", name="New chat").tap()
        expect(phone.locator("#welcome")).to_be_visible()
