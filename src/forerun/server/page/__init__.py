"""The chat page at `/`: the files beside this one, as one document that fetches nothing else."""

import base64
import hashlib
from functools import cache
from importlib import resources

from starlette.responses import HTMLResponse, Response

# They become one module, in this order, so each may use what those before it define.
_SCRIPTS = ("dom.js", "blocks.js", "inlines.js", "markdown.js", "api.js", "reply.js", "chat.js")


def response() -> Response:
    return HTMLResponse(*_page())


@cache
def _page() -> tuple[str, int, dict[str, str]]:
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    document = (
        _read("page.html")
        .replace("<style></style>", f"<style>{style}</style>")
        .replace("<script></script>", f'<script type="module">{script}</script>')
    )
    policy = (
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "connect-src 'self'",
        "img-src data:",  # the tab's icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so no string can be parsed as HTML
    )
    headers = {
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "X-Frame-Options": "DENY",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    return document, 200, headers


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
