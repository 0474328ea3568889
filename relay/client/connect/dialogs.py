"""Shows the agent's permission and input requests as dialogs in the editor, and sends the answers back.

The first answer from any device decides, so a dialog is closed when the log shows another's answer.
"""

import asyncio
from collections.abc import Iterable

from relay.client.connect import updates
from relay.client.connect.context import SessionContext, retry_through_outage
from relay.protocol import elicitations, jsontext
from relay.protocol.conversation.items import Object, string_or
from relay.protocol.elicitations import ELICITATION_METHOD
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.permissions import PERMISSION_METHOD


class Dialogs:
    def __init__(self, context: SessionContext) -> None:
        self._context = context
        self._asked: dict[bytes, asyncio.Task[None]] = {}
        """A task for each request, by its JSON id. It stays until the log shows the request as closed."""
        self._elicitations: set[str] = set()
        """The ids of the requests to open a URL that the editor was sent, until they are complete."""

    def ask(self, request: Object, *, is_mine: bool) -> None:
        if _key(request) in self._asked or member(request, "params", "_meta", "relay", "approved"):
            return
        self._asked[_key(request)] = asyncio.create_task(self._ask(request, is_mine))

    def close(self, response: Object) -> None:
        if task := self._asked.pop(_key(response), None):
            task.cancel()

    def complete(self, params: Object) -> None:
        """Pass the completion of a request to open a URL on, if the editor knows of that request."""
        if (elicitation := elicitations.id_in(params)) in self._elicitations:
            self._elicitations.remove(elicitation)
            self._context.editor.notify(elicitations.COMPLETION, params)

    def keep_only(self, pending: Iterable[Object]) -> None:
        for key in self._asked.keys() - set(map(_key, pending)):
            self._asked.pop(key).cancel()

    async def _ask(self, request: Object, is_mine: bool) -> None:
        context = self._context
        params = updates.request_for(context.session, request, context.updates.conversation)
        can_show = request["method"] == PERMISSION_METHOD or (
            request["method"] == ELICITATION_METHOD
            and context.editor.offers("elicitation", string_or(params.get("mode"), "form"))
        )
        if can_show and (elicitation := elicitations.id_in(params)) is not None:
            self._elicitations.add(elicitation)
        result = (await context.editor.ask(request["method"], params)).get("result") if can_show else None
        if not isinstance(result, dict):
            return context.notice(
                "The agent waits for an answer that must come from another client.", "pending"
            )
        # An editor cancels its dialogs when it closes a session. That must not cancel another's request.
        if not is_mine and (
            result.get("action") == "cancel" or member(result, "outcome", "outcome") == "cancelled"
        ):
            return
        try:
            await retry_through_outage(lambda: context.client.reply(context.session, request["id"], result))
        except RelayError as error:
            if error.code not in ("not_pending", "turn_ended"):
                context.notice(f"The answer did not reach the agent: {error}", error.code, "error")


def _key(message: Object) -> bytes:
    return jsontext.dumps(message.get("id"))
