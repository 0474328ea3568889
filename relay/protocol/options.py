"""An agent's options, such as its model and its mode, and which of their values a client may choose.

An option has the form of ACP v1's `SessionConfigOption`. An agent may put anything in one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from relay.protocol.conversation.items import Object, objects_in, string_or
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member

Value = str | bool
Config = Mapping[str, Value]

HARMLESS = ("model", "thought_level")
"""The categories that cannot switch off requests for permission, as a mode can."""

EVERY_BLOCK = {"image": True, "audio": True, "embeddedContext": True}


class Offer(msgspec.Struct, rename="camel"):
    """What a pool tells clients before any prompt. Its options have only the values that they may choose."""

    options: list[Object] = []
    commands: list[Object] = []
    prompt_capabilities: dict[str, bool] = msgspec.field(default_factory=EVERY_BLOCK.copy)

    def refusal(self, name: str, value: object) -> str | None:
        if not (option := find(self.options, name)):
            offered = ", ".join(each["id"] for each in self.options) or "none"
            return f"the pool has no option {name[:80]!r}; it has {offered}"
        if not takes(option, value):
            offered = ", ".join(map(as_text, values(option)[:20]))
            return f"the pool does not offer that value for {name!r}; it offers {offered}"
        return None

    def check(self, config: Mapping[str, object]) -> None:
        for name, value in config.items():
            if value is not None and (refusal := self.refusal(name, value)):
                raise RelayError("not_offered", refusal)

    def resolve(self, config: Config) -> dict[str, Value]:
        """Every option's value for a session with these choices."""
        return current(self.options) | {n: v for n, v in config.items() if not self.refusal(n, v)}


class OptionPolicy:
    """The operator's `--config` and `--allow-config`."""

    def __init__(self, defaults: Iterable[str], allowed: Iterable[str]) -> None:
        pairs = [each.partition("=") for each in defaults]
        if not all(name and value for name, _, value in pairs):
            raise ValueError("--config takes ID=VALUE, such as mode=plan")
        self.defaults = {name: value for name, _, value in pairs}
        self._allowed: dict[str, set[str]] = {}
        """An empty text stands for every value."""
        for name, equals, value in (each.partition("=") for each in allowed):
            if not name or (equals and not value):  # as from a variable that is not set
                raise ValueError("--allow-config takes ID or ID=VALUE, such as mode=plan")
            self._allowed.setdefault(name, set()).add(value)

    def mistakes(self, offered: Sequence[Object]) -> Iterator[str]:
        for name in sorted({*self.defaults, *self._allowed}):
            if not (option := find(offered, name)):
                yield f"The agent has no option {name}; it has {', '.join(current(offered)) or 'none'}"
                continue
            known = list(map(as_text, values(option)))
            for value in sorted(self._allowed.get(name, set()) - {"", *known}):
                yield f"The agent's option {name} has no value {value}; it has {', '.join(known)}"

    def default_for(self, name: str, option: Object | None) -> Value | None:
        if (text := self.defaults.get(name)) is not None and option and option["type"] == "boolean":
            return {"true": True, "false": False}.get(text, text)
        return text

    def allows(self, option: Object, value: Value) -> bool:
        if option["id"] not in self._allowed:
            return option.get("category") in HARMLESS
        return not self._allowed[option["id"]].isdisjoint(("", as_text(value)))

    def narrow(self, option: Object) -> Object:
        """With the values that a client may choose, which include the one that a session starts with."""
        kept = [v for v in values(option) if v == option["currentValue"] or self.allows(option, v)]
        if option["type"] == "boolean":
            return option if len(kept) == 2 else option | {"_meta": {"relay": {"fixed": True}}}
        return option | {"options": _only(option["options"], kept)}


def listed(given: object) -> list[Object]:
    """Those of ACP v1's or v2's `configOptions` that have an id and a value of a known type."""
    found = []
    for each in objects_in(given):
        name, value = each.get("id", each.get("configId")), each.get("currentValue")
        option = {"name": name, **each, "id": name}
        if isinstance(name, str) and isinstance(value, bool):
            found.append(option | {"type": "boolean"})
        elif isinstance(name, str) and isinstance(value, str) and each.get("type", "select") == "select":
            found.append(chosen(option | {"type": "select", "options": _entries(each.get("options"))}, value))
    return found


def from_legacy(kind: str, state: object) -> list[Object]:
    """An older agent's `modes` or `models`, as the option `mode` or `model`."""
    title = kind.capitalize()
    entries = [
        {"value": each.get("modelId", each.get("id"))}
        | {n: each[n] for n in ("name", "description") if n in each}
        for each in objects_in(member(state, f"available{title}s"))
    ]
    value = member(state, f"current{title}Id")
    return listed([{"id": kind, "name": title, "category": kind, "currentValue": value, "options": entries}])


def to_legacy(kind: str, option: Object) -> Object:
    """The option `mode` or `model` as the `modes` or `models` that older clients read."""
    title, key = kind.capitalize(), "id" if kind == "mode" else "modelId"
    entries = [
        {key: each["value"]} | {n: each[n] for n in ("name", "description") if n in each}
        for each in _flat(option)
    ]
    return {f"current{title}Id": option["currentValue"], f"available{title}s": entries}


def find(options: Sequence[Object], name: str) -> Object | None:
    return next((each for each in options if each["id"] == name), None)


def of_category(options: Sequence[Object], category: str) -> Object | None:
    return next((o for o in options if o.get("category") == category and o["type"] == "select"), None)


def current(options: Sequence[Object]) -> dict[str, Value]:
    return {each["id"]: each["currentValue"] for each in options}


def chosen(option: Object, value: Value) -> Object:
    """The option with that value. A picker can show only a value that is in its list."""
    if (
        option["type"] == "select"
        and isinstance(value, str)
        and all(e["value"] != value for e in _flat(option))
    ):
        entry: Object = {"value": value, "name": value}
        if any("group" in each for each in option["options"]):
            entry = {"group": value, "name": value, "options": [entry]}
        option = option | {"options": [*option["options"], entry]}
    return option | {"currentValue": value} if type(value) is type(option["currentValue"]) else option


def values(option: Object) -> list[Value]:
    if option["type"] == "select":
        return [each["value"] for each in _flat(option)]
    return [option["currentValue"]] if member(option, "_meta", "relay", "fixed") else [False, True]


def takes(option: Object, value: object) -> bool:
    return isinstance(value, str | bool) and value in values(option)


def as_text(value: Value) -> str:
    return value if isinstance(value, str) else str(value).lower()


def _entries(given: object, *, grouped: bool = True) -> list[Object]:
    found: list[Object] = []
    for each in objects_in(given):
        if isinstance(value := each.get("value"), str):
            found.append(
                {n: v for n, v in each.items() if n != "group"} | {"name": string_or(each.get("name"), value)}
            )
        elif grouped and isinstance(group := each.get("group", each.get("groupId")), str):
            found.append(
                {
                    "name": group,
                    **each,
                    "group": group,
                    "options": _entries(each.get("options"), grouped=False),
                }
            )
    return found


def _flat(option: Object) -> list[Object]:
    return [
        each for entry in option["options"] for each in (entry["options"] if "group" in entry else [entry])
    ]


def _only(entries: list[Object], kept: list[Any]) -> list[Object]:
    narrowed = [e | {"options": _only(e["options"], kept)} if "group" in e else e for e in entries]
    return [each for each in narrowed if (each["options"] if "group" in each else each["value"] in kept)]
