"""The Lua scripts, which lie beside their callers. Redis has no `require`, so each is given one.

`FORMAT`, `TRANSITIONS`, `MARK.X` and `LIMIT.X` in a script stand for the values that Python has.
"""

import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from relay.protocol import feedback, turns
from relay.store import sizes
from relay.store.redis.keys import FORMAT

SOURCES: dict[str, str] = {}


def _lua_table(table: Mapping[Any, Any]) -> str:
    pairs = (
        f"['{key}'] = {_lua_table(value) if isinstance(value, Mapping) else repr(str(value))}"
        for key, value in table.items()
    )
    return "{" + ", ".join(pairs) + "}"


_MARKS = ("PROMPT", "RUNNING", "CONTENT", "END", "ASK", "ANSWER", "CANCEL", "CLIENT", "OTHER", "HOLE")
_LIMITS = {
    "PENDING": turns.MAX_PENDING,
    "STEPS": turns.MAX_STEPS,
    "STEPS_BYTES": turns.MAX_STEPS_BYTES,
    "CALLS": turns.MAX_CALLS,
    "QUEUED": turns.MAX_QUEUED,
    "FORKS": turns.MAX_FORKS,
    "FRAMES": turns.MAX_FRAMES,
    "RATINGS": feedback.MAX_RATINGS,
    "RATING_BYTES": feedback.MAX_BYTES,
    "STAGED_FRAMES": sizes.STAGED_FRAMES,
    "TOMBSTONE_MS": sizes.TOMBSTONE_MS,
    **{name: value for name, value in vars(sizes).items() if name.endswith("_BYTES")},
}
# Written into the scripts' text, since a table of them would be built anew in each call.
_CONSTANTS = {
    "FORMAT": str(FORMAT),
    "TRANSITIONS": _lua_table(turns.TRANSITIONS),
    **{f"MARK.{name}": f"'{getattr(turns, name).decode()}'" for name in _MARKS},
    **{f"LIMIT.{name}": str(value) for name, value in _LIMITS.items()},
}
_CONSTANT = re.compile(r"\b(?:FORMAT|TRANSITIONS|(?:MARK|LIMIT)\.[A-Z_]+)\b")
# A module runs when it is first required, so a call pays only for those on its way.
_REQUIRE = """local loaded = {{}}
local function require(name)
  if loaded[name] then return loaded[name]
  {}
  end
  return loaded[name]
end"""


def load(name: str, flags: str = "", *, entry: str = "") -> str:
    """Register a script, named by its path under `store`, with the modules it requires. Returns its SHA.

    With `entry`, the file is a module too, and the script calls that function of it.
    """
    modules = [
        f"elseif name == '{each}' then loaded[name] = (function()\n{_text(each)}\nend)()"
        for each in sorted(_required(name) | ({name} if entry else set()))
    ]
    main = f"return require('{name}').{entry}()" if entry else _text(name)
    source = "\n".join([f"#!lua{flags and ' flags=' + flags}", _REQUIRE.format("\n".join(modules)), main])
    sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
    SOURCES[sha] = source
    return sha


@cache
def _text(name: str) -> str:
    text = files("relay.store").joinpath(name.replace(".", "/") + ".lua").read_text("utf-8")
    return _CONSTANT.sub(lambda found: _CONSTANTS[found[0]], text)


@cache
def _required(name: str) -> set[str]:
    direct = set(re.findall(r"require\('([\w.]+)'\)", _text(name)))
    return direct.union(*map(_required, direct))
