"""Builds the body that an endpoint is posted, and turns its interrupts into permission requests. No I/O."""

import secrets

from relay import tracing
from relay.dialects.ag_ui.events import PROTOCOL_VERSION
from relay.dialects.ag_ui.for_endpoint import ENDPOINT_ID_META
from relay.dialects.ag_ui.ordering import with_results_after_calls
from relay.dialects.ag_ui.stored import kept_in
from relay.dialects.chat.page_tools import INPUT_META
from relay.protocol.conversation.ag_ui_frames import AG_UI_META, RUN_META
from relay.protocol.conversation.items import Object, object_or_empty, objects_in, string_or
from relay.protocol.errors import TurnError
from relay.protocol.jsontext import member
from relay.protocol.permissions import ALLOW_OR_REJECT, chosen_in, permission_request
from relay.protocol.work import AgUiThread


class RunInput:
    def __init__(self, session: str, turn: int, thread: AgUiThread) -> None:
        self._session, self._turn, self._thread = session, turn, thread
        self._used_ids = None if thread.used_ids is None else set(thread.used_ids)

    def body(self, prompt: Object) -> Object:
        """AG-UI's `RunAgentInput`. `prompt` is the `params` of the turn's prompt."""
        answers, kept = self._thread.answers, kept_in(prompt)
        run, given = kept, _input_in(object_or_empty(prompt.get("_meta")))
        resume = [] if answers else objects_in(kept.get("resume"))
        for name, result in answers.items():
            own = object_or_empty(member(result, "_meta", AG_UI_META))
            resume.append((own or _as_approval(result)) | {"interruptId": name})
        if answers:
            run, given = _of_answers(
                [object_or_empty(member(each, "_meta")) for each in answers.values()], given
            )
        messages = [message for message in self._thread.messages if message["role"] != "activity"]
        return {
            "threadId": self._session,
            "runId": string_or(run.get("runId"), f"{self._turn}-{secrets.token_hex(4)}"),
            **({"parentRunId": run["parentRunId"]} if isinstance(run.get("parentRunId"), str) else {}),
            "protocolVersion": PROTOCOL_VERSION,
            "messages": with_results_after_calls(messages),
            "state": {} if self._thread.state is None else self._thread.state,
            "tools": objects_in(given.get("tools")),
            "context": objects_in(given.get("context")),
            "forwardedProps": given.get("forwardedProps", {}),
            **({"resume": resume} if resume else {}),
        }

    def request_for(self, interrupt: Object) -> Object:
        if not isinstance(name := interrupt.get("id"), str):
            raise TurnError("The agent's endpoint sent an interrupt with no id.", "agent_error")
        # Endpoints reuse ids, and a late or repeated answer must not approve something else.
        shown = f"{name}~{secrets.token_hex(4)}"
        if self._used_ids is not None and name not in self._used_ids:
            self._used_ids.add(shown := name)
        title = string_or(interrupt.get("message"), string_or(interrupt.get("reason"), ""))
        call = {"toolCallId": interrupt.get("toolCallId") or shown}
        call |= {} if interrupt.get("toolCallId") else {"title": title}
        meta = {AG_UI_META: interrupt | {"id": shown}, ENDPOINT_ID_META: name}
        return permission_request(self._session, call, ALLOW_OR_REJECT, title=title, _meta=meta)


def _of_answers(metas: list[Object], of_prompt: Object) -> tuple[Object, Object]:
    """The ids and the input of the run that has answered. Only a chat client's answer has its own input."""
    run, given = Object(), {} if any(AG_UI_META in each for each in metas) else of_prompt
    for meta in metas:
        run = object_or_empty(meta.get(RUN_META)) or run
        if isinstance(sent := meta.get(INPUT_META), dict):
            given = sent if AG_UI_META in meta else _from_other_client(sent)
    return run, given


def _input_in(meta: Object) -> Object:
    """The tools, context and props in a prompt's `_meta`."""
    is_foreign = any(isinstance(member(meta, "relay", name), dict) for name in ("aiSdk", "openai"))
    return _from_other_client(meta) if is_foreign else meta


def _from_other_client(meta: Object) -> Object:
    """What `useChat` or an OpenAI SDK has sent goes in `forwardedProps`, unless it has AG-UI's own form."""
    props = {name: value for name, value in meta.items() if name not in ("relay", *tracing.FIELDS)}
    tools, given = props.get("tools"), Object()
    if isinstance(tools, dict) and all(isinstance(each, dict) for each in tools.values()):
        tools = [each | {"name": name} for name, each in tools.items()]  # As assistant-ui sends them.
    if _all_have(tools, "name"):
        del props["tools"]
        given["tools"] = [_tool(each) for each in objects_in(tools)]
    if _all_have(props.get("context"), "description", "value"):
        given["context"] = props.pop("context")
    if isinstance(props.get("state"), dict):
        del props["state"]
    own = props.pop("forwardedProps") if isinstance(props.get("forwardedProps"), dict) else {}
    return given | {"forwardedProps": props | own}


def _all_have(items: object, *names: str) -> bool:
    return isinstance(items, list) and all(
        isinstance(member(each, name), str) for each in items for name in names
    )


def _tool(given: Object) -> Object:
    rest = {name: given[name] for name in ("parameters", "metadata") if given.get(name) is not None}
    return {"name": given["name"], "description": string_or(given.get("description"), ""), **rest}


def _as_approval(result: object) -> Object:
    """Converts the answer of a client that does not speak AG-UI to an entry of `resume`."""
    chosen, reason = chosen_in(result), member(result, "_meta", "reason")
    payload = {"approved": chosen == "allow", **({"reason": reason} if isinstance(reason, str) else {})}
    return {"status": "resolved", "payload": payload} if chosen else {"status": "cancelled"}
