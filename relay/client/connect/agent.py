"""The ACP methods that an editor calls. The editor's folder and MCP servers are never sent to the relay."""

import functools
import os
from collections.abc import AsyncGenerator
from importlib.metadata import version
from typing import Any

from relay.client.client import Client
from relay.client.connect.config_options import ConfigOptions
from relay.client.connect.context import SessionContext
from relay.client.connect.editor import Editor, Method
from relay.client.connect.session import OpenSession
from relay.client.documents import Agent, Session
from relay.client.events import Event
from relay.client.following import follow
from relay.client.http import Token
from relay.protocol import options
from relay.protocol.conversation.items import Object, string_or
from relay.protocol.errors import RelayError
from relay.protocol.names import check_name

_MAX_LIST_PAGES = 20


class ProxyAgent:
    def __init__(self, url: str, token: Token, pool: str, *, answers_all: bool) -> None:
        self._url, self._token, self._answers_all = url, token, answers_all
        self._pool = check_name(pool, "an agent's name")
        self._client, self._editor = Client(url, token=token), Editor()
        self._sessions: dict[str, OpenSession] = {}

    async def run(self) -> None:
        methods: dict[str, Method] = {
            "initialize": self._initialize,
            "session/new": self._new,
            "session/load": functools.partial(self._open, replays=True),
            "session/resume": functools.partial(self._open, replays=False),
            "session/list": self._list,
            "session/prompt": self._prompt,
            "session/cancel": self._cancel,
            "session/close": self._close,
            "session/set_config_option": self._set_option,
            "session/set_mode": functools.partial(self._set_mode_or_model, "mode"),
            "session/set_model": functools.partial(self._set_mode_or_model, "model"),
        }
        async with self._client:
            await self._editor.serve(methods)
            for opened in self._sessions.values():
                opened.detach()

    async def _initialize(self, params: Object) -> Object:
        self._editor.capabilities, offer = params.get("clientCapabilities"), await self._offer(self._pool)
        return {
            "protocolVersion": 1,
            "agentInfo": {"name": "acp-relay", "title": self._pool, "version": version("acp-relay")},
            "authMethods": [],
            "agentCapabilities": {
                "loadSession": True,
                "promptCapabilities": offer["promptCapabilities"] if offer else options.EVERY_BLOCK,
                "sessionCapabilities": {"list": {}, "resume": {}, "close": {}},
            },
        }

    async def _new(self, params: Object) -> Object:
        offer = await self._offer(self._pool)
        session = await self._client.create(agent=self._pool)
        self._sessions[session["sessionId"]] = opened = self._new_open_session(session, offer)
        opened.go_live([], "" if offer else f"No worker has served the pool {self._pool}. Is that its name?")
        return {"sessionId": session["sessionId"], **opened.config.response()}

    async def _open(self, params: Object, *, replays: bool) -> Object:
        name = string_or(params.get("sessionId"), "")
        session = await self._client.get(name)
        offer = await self._offer(session["agent"])
        is_open = name in self._sessions
        opened = self._sessions.setdefault(name, self._new_open_session(session, offer))
        opened.config.choose(
            {**options.current(options.listed(offer and offer["options"])), **session["config"]}
        )
        try:
            if replays or not is_open:
                opened.go_live(await opened.replay() if replays else [])
        except RelayError:
            await self._close(params)
            raise
        return opened.config.response()

    async def _list(self, params: Object) -> Object:
        """An editor hides the sessions of other folders, so every session reports the editor's own `cwd`."""
        cwd, cursor = string_or(params.get("cwd"), os.getcwd()), string_or(params.get("cursor"), None)
        for _ in range(_MAX_LIST_PAGES):
            page = await self._client.list(cursor=cursor, limit=200)
            found, cursor = [each for each in page["sessions"] if each["agent"] == self._pool], page["next"]
            if found or not cursor:
                break
        sessions = [
            {"sessionId": s["sessionId"], "cwd": cwd, "title": s["title"], "updatedAt": s["updatedAt"]}
            for s in found
        ]
        return {"sessions": sessions, **({"nextCursor": cursor} if cursor else {})}

    async def _prompt(self, params: Object) -> Object:
        return await self._session_in(params).prompt(params.get("prompt"))

    async def _cancel(self, params: Object) -> None:
        await self._session_in(params).cancel()

    async def _close(self, params: Object) -> Object:
        if opened := self._sessions.pop(string_or(params.get("sessionId"), ""), None):
            opened.detach()
        return {}

    async def _set_option(self, params: Object) -> Object:
        opened = self._session_in(params)
        await self._choose(opened, params.get("configId"), params.get("value"))
        return {"configOptions": opened.config.options}

    async def _set_mode_or_model(self, kind: str, params: Object) -> Object:
        opened = self._session_in(params)
        option = options.of_category(opened.config.options, kind)
        await self._choose(opened, option["id"] if option else kind, params.get(f"{kind}Id"))
        return {}

    async def _choose(self, opened: OpenSession, name: object, value: object) -> None:
        if not (isinstance(name, str) and isinstance(value, str | bool)):
            raise RelayError("bad_request", "an option needs an id, and a string or a boolean as its value")
        await self._client.update(opened.context.session, config={name: value})
        opened.context.show(*opened.config.choose({name: value}))

    def _session_in(self, params: Object) -> OpenSession:
        if opened := self._sessions.get(string_or(params.get("sessionId"), "")):
            return opened
        raise RelayError("not_found", "that session is not open here; load or resume it first")

    def _new_open_session(self, session: Session, offer: Agent | None) -> OpenSession:
        def events(**query: Any) -> AsyncGenerator[Event]:
            return follow(self._url, session["sessionId"], token=self._token, **query).__aiter__()

        takes_booleans = self._editor.offers("session", "configOptions", "boolean")
        config = ConfigOptions(offer["options"] if offer else [], takes_booleans=takes_booleans)
        context = SessionContext(session["sessionId"], self._client, self._editor)
        opened = OpenSession(context, events, config, session["offset"], answers_all=self._answers_all)
        opened.commands = offer["commands"] if offer else []
        return opened

    async def _offer(self, pool: str | None) -> Agent | None:
        try:
            return await self._client.agent(pool) if pool else None
        except RelayError as error:
            if error.code == "not_found" or (error.code == "forbidden" and pool != self._pool):
                return None
            raise
