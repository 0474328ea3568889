"""The routes that serve the JavaScript client and the viewer, from the folder `web`."""

import hashlib
import re
from functools import cache
from pathlib import Path

from starlette.responses import Response

from relay.protocol.errors import RelayError
from relay.server.routes.calls import Call

_WEB = Path(__file__).parents[1] / "web"
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_HEADERS = {
    # Trusted Types with no policy: the browser refuses to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_IMPORT_OR_EXPORT = re.compile(r"^(import|export) \{[^}]*\}[^;]*;\n", re.MULTILINE)


class _File:
    def __init__(self, body: bytes, suffix: str) -> None:
        self._body, self._type = body, _TYPES[suffix]
        self._tag = f'"{hashlib.sha256(body).hexdigest()[:20]}"'

    def answer(self, call: Call) -> Response:
        headers = {**_HEADERS, "ETag": self._tag}
        if self._tag.encode() in call.headers.get(b"if-none-match", b""):
            return Response(status_code=304, headers=headers)
        return Response(self._body, headers=headers, media_type=self._type)


async def client(call: Call) -> Response:
    return _client().answer(call)


async def page(call: Call) -> Response:
    return _from_viewer(call, "index.html")


async def viewer_file(call: Call) -> Response:
    return _from_viewer(call, call.scope["path_params"]["file"])


async def library(call: Call) -> Response:
    return _from_viewer(call, "vendor/" + call.scope["path_params"]["file"])


def _from_viewer(call: Call, name: str) -> Response:
    if not call.replica.settings.viewer:
        raise RelayError("not_found", "the viewer is turned off (--no-viewer)")
    if name not in _viewer():
        raise RelayError("not_found", "the viewer has no such file")
    return _viewer()[name].answer(call)


@cache
def _viewer() -> dict[str, _File]:
    """A request only picks from these, so it never names a path on disk."""
    folder = _WEB / "viewer"
    paths = (path for path in folder.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(folder).as_posix(): _File(path.read_bytes(), path.suffix) for path in paths}


@cache
def _client() -> _File:
    """The client's modules as one, which can be saved or imported on its own.

    For that, they import and export only in lists, and share no top-level name.
    """
    folder = _WEB / "client"
    paths = [*sorted(folder.glob("*.js")), *sorted(folder.glob("vendor/*.js"))]
    modules = [_IMPORT_OR_EXPORT.sub("", path.read_text("utf-8")) for path in paths]
    exports = re.sub(r' from "[^"]+";', ";", (_WEB / "client.js").read_text("utf-8"))
    licences = [f"/*!\n{path.read_text('utf-8')}*/\n" for path in sorted(folder.glob("vendor/*.txt"))]
    return _File("\n".join([exports, *modules, *licences]).encode(), ".js")
