"""The Lua scripts, which live in files beside this one."""

import hashlib
from importlib.resources import files

from relay.store.keys import FORMAT

SOURCES: dict[str, str] = {}


def load(*names: str, flags: str = "") -> str:
    """Register these files as one script, and return its SHA for EVALSHA."""
    body = "\n".join(files("relay.store").joinpath(f"{name}.lua").read_text("utf-8") for name in names)
    source = f"#!lua{flags and ' flags=' + flags}\nlocal FORMAT = {FORMAT}\n{body}"
    sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
    SOURCES[sha] = source
    return sha
