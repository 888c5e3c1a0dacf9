"""Takes the README's picture of the chat page: a reply coloured by drafter, and its replay.

It needs chromium on PATH. Flags that it does not know go to `forerun serve`.
The times in the picture are real, so take it on an idle machine.
"""

import argparse
import shutil
import time
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

from servers import forerun_server

PROMPT = """Add type hints:
```python
def variance(xs):
    mean = sum(xs) / len(xs)
    squares = [(x - mean) ** 2 for x in xs]
    return sum(squares) / (len(xs) - 1)
```"""
WIDTH = 800


def settle(browser: Browser) -> None:
    """Chromium works for seconds after it starts, which would slow the reply and not its replay."""
    session, before = browser.new_browser_cdp_session(), 0.0
    for _ in range(30):
        processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
        used = sum(process["cpuTime"] for process in processes)
        if used - before < 0.03:
            return
        before = used
        time.sleep(1)


def converse(page: Page, prompt: str) -> str:
    """Asks, replays, and gives the page's verdict."""
    page.get_by_label("Temperature").select_option("0")
    page.get_by_label("Message").fill(prompt)
    page.get_by_role("button", name="Send").click()
    page.get_by_role("button", name="Replay with no drafts").click()
    page.locator(".comparison:is([data-outcome=identical], [data-outcome=different])").wait_for()
    return page.locator(".verdict").inner_text()


def fit_height(page: Page) -> None:
    """Makes the window just as tall as the conversation."""
    page.set_viewport_size({"width": WIDTH, "height": 300})
    hidden = page.locator("#scroller").evaluate("box => box.scrollHeight - box.clientHeight")
    page.set_viewport_size({"width": WIDTH, "height": 300 + hidden})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/page.png")
    arguments, server_flags = parser.parse_known_args()
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if not (chromium := next(found, None)):
        raise SystemExit("this needs chromium on PATH")

    with forerun_server(arguments.model, *server_flags) as server, sync_playwright() as playwright:
        # A first request pays for warming up, which would count against the drafts.
        hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
        server.fetch("/v1/chat/completions", hello | {"model": arguments.model, "speculate": False})
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-lcd-text"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page()
        page.set_default_timeout(300_000)
        page.goto(f"http://127.0.0.1:{server.port}/")
        settle(browser)
        print(converse(page, arguments.prompt))
        page.mouse.move(0, 0)
        fit_height(page)
        page.screenshot(path=arguments.output)
    print(f"{arguments.output}: {arguments.output.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
