"""The options and commands that one process has reported, in ACP v1's form, v2's or the older one."""

import asyncio
from typing import Any

from relay.protocol import options
from relay.protocol.conversation.items import Object, objects_in
from relay.protocol.jsontext import member
from relay.protocol.options import Value


class AgentOptions:
    def __init__(self) -> None:
        self.commands: list[Object] = []
        self.has_commands = asyncio.Event()
        self.guessed: set[str] = set()
        """The ids of the options whose values are guesses, because the agent has not reported them."""
        self.config_options: list[Object] = []
        self.legacy: dict[str, list[Object]] = {}
        """The agent's `modes` and `models` as options, by category. They predate `configOptions`."""

    @property
    def options(self) -> list[Object]:
        return self.config_options + [
            each
            for kind, legacy in self.legacy.items()
            for each in legacy
            if not (options.of_category(self.config_options, kind) or options.find(self.config_options, kind))
        ]

    def update_from(self, reported: object) -> None:
        """Take the options and commands from a call's result or from a session update."""
        if isinstance(given := member(reported, "configOptions"), list):
            self.config_options, self.guessed = options.listed(given), set()
        for kind in ("mode", "model"):
            if state := member(reported, f"{kind}s"):
                self.legacy[kind] = options.from_legacy(kind, state)
        if isinstance(given := member(reported, "availableCommands"), list):
            self.commands = objects_in(given)
            self.has_commands.set()
        mode = member(reported, "currentModeId") or member(reported, "modeId")
        if isinstance(mode, str) and (option := options.of_category(self.options, "mode")):
            self.set_value(option["id"], mode)

    def guess(self, other: "AgentOptions") -> None:
        """Copy another process's options, and mark their values as guesses."""
        self.config_options, self.legacy = (
            list(other.config_options),
            {kind: list(each) for kind, each in other.legacy.items()},
        )
        self.guessed = {each["id"] for each in self.options}

    def set_value(self, name: str, value: Value) -> None:
        self.guessed.discard(name)
        for listed in (self.config_options, *self.legacy.values()):
            listed[:] = [options.chosen(each, value) if each["id"] == name else each for each in listed]

    def request_to_set(self, name: str, value: Value, v2: bool) -> tuple[str, dict[str, Any]]:
        """The method and the parameters that set an option."""
        if not options.find(self.config_options, name):
            return f"session/set_{name}", {f"{name}Id": value}
        kind = {"type": "boolean"} if isinstance(value, bool) else {"type": "id"} if v2 else {}
        return "session/set_config_option", {"configId": name, "value": value, **kind}
