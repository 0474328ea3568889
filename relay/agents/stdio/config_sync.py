"""Keeps a process's options and its session's `config` the same.

Each prompt starts with the session's choices, or else the defaults. When the agent changes an option itself,
as when it leaves its plan mode, the new value becomes the session's choice. If no client could have chosen
that value, it lasts only for that turn.
"""

import asyncio
import contextlib
import logging

from relay.agents.stdio.client import CallRefused, HostedAgent, PromptRejected
from relay.protocol import frames, options
from relay.protocol.conversation.items import Object
from relay.protocol.errors import RelayError
from relay.protocol.options import HARMLESS, Config, OptionPolicy, Value
from relay.protocol.work import Work

logger = logging.getLogger("relay.worker")


class ConfigSync:
    def __init__(
        self, agent: HostedAgent, work: Work, policy: OptionPolicy, categories: dict[str, object]
    ) -> None:
        """All of a worker's processes share `categories`, since an option may exist only with some models."""
        self.initial_values: dict[str, Value] = {}
        """The agent's own values, to go back to when a choice is removed."""
        self._agent, self._policy, self._categories = agent, policy, categories
        self._work = work
        self._config: Config = {}
        self._values: Config = {}
        """The session's config and the agent's values, as they were after the last `apply`."""
        self._refused: set[tuple[str, Value]] = set()
        self._lock = asyncio.Lock()

    async def apply(self, *, for_prompt: bool) -> None:
        """Give the agent the session's config.

        Raises PromptRejected if the agent is left with options under which a prompt must not run.
        """
        async with self._lock:
            session = self._agent.log.session  # The probe's session is "", and has no config.
            reported = self._agent.reported
            stored: Config = (await self._work.document(session))["config"] if session else {}
            self._categories |= {each["id"]: each.get("category") for each in reported.options}
            config, before = dict(stored), dict(self._config)
            own_changes = self._adopt_own_changes(config)
            names = {**self.initial_values, **self._policy.defaults, **config}
            try:
                # The model is set first, since a change of model may reset the other options.
                for name in sorted(names, key=lambda name: self._categories.get(name) != "model"):
                    is_new = name not in own_changes and config.get(name) != before.get(name)
                    if for_prompt or is_new or self._was_reset(name, own_changes):
                        await self._set(name, config)
            finally:
                self._config, self._values = config, options.current(reported.options)
                changes = {n: config.get(n) for n in {*stored, *config} if stored.get(n) != config.get(n)}
                if changes and session:
                    # If this fails, the stored choices are applied again.
                    with contextlib.suppress(RelayError):
                        await self._work.amend_config(session, stored, changes)
                await self._agent.record_options(again=bool(changes.keys() - own_changes.keys()))

    def _adopt_own_changes(self, config: dict[str, Value]) -> dict[str, Value]:
        """Put in `config` the options that the agent has changed itself, and return those."""
        own_changes = {}
        for option in self._agent.reported.options:
            name, value = option["id"], option["currentValue"]
            if self._values.get(name, value) != value and config.get(name) == self._config.get(name):
                own_changes[name] = value
                config.pop(name, None)
                if value != self._default(name, option) and self._policy.allows(option, value):
                    config[name] = value
        return own_changes

    def _was_reset(self, name: str, own_changes: Config) -> bool:
        now = options.current(self._agent.reported.options)
        return name in now and now[name] != own_changes.get(name, self._values.get(name))

    def _default(self, name: str, option: Object | None) -> Value | None:
        given = self._policy.default_for(name, option)
        return self.initial_values.get(name) if given is None else given

    async def _set(self, name: str, config: dict[str, Value]) -> None:
        """Set one option to its choice or its default.

        A choice that cannot be applied is removed from `config`, so that no picker shows it.
        """
        option = options.find(self._agent.reported.options, name)
        default, choice = self._default(name, option), config.get(name)
        if choice is not None and choice != default:
            if not self._policy.allows(
                option or {"id": name, "category": self._categories.get(name)}, choice
            ):
                await self._notify_ignored(
                    f"This pool does not offer {_pair(name, choice)}, so that is ignored."
                )
            elif await self._request_value(name, option, choice):
                return
            del config[name]
        is_asked_for = name in self._policy.defaults
        if default is not None and (is_asked_for or (option and options.takes(option, default))):
            await self._request_value(name, option, default)

    async def _request_value(self, name: str, option: Object | None, value: Value) -> bool:
        """Ask the agent to take a value. Returns False if it refuses a harmless option.

        A wrong model is only a nuisance. A wrong mode may let the agent do what the user has ruled out, so
        the refusal of such an option raises PromptRejected.
        """
        reported, is_harmless = self._agent.reported, self._categories.get(name) in HARMLESS
        if option and option["currentValue"] == value and name not in reported.guessed:
            return True
        if is_harmless and (not option or (name, value) in self._refused):
            return not option
        try:
            if not option:
                raise CallRefused("it has no such option")
            await self._agent.set_option(name, value)
            # Harmless options are not checked, since the agent may report a model under another name.
            if not is_harmless and options.current(reported.options).get(name) != value:
                raise CallRefused("it has kept another value")
        except CallRefused as error:
            logger.warning("Cannot give the agent %s: %s", _pair(name, value), error)
            title = f"The agent does not take {_pair(name, value)}."
            if not is_harmless:
                raise PromptRejected(title, "config_refused") from None
            if value == self._default(name, option):  # Without this, every prompt would repeat the notice.
                self._refused.add((name, value))
            await self._notify_ignored(title)
            return False
        return True

    async def _notify_ignored(self, title: str) -> None:
        await self._agent.log.update(frames.notice(title, "config_ignored"))


def _pair(name: str, value: Value) -> str:
    return f"{name[:80]}={options.as_text(value)[:80]}"
