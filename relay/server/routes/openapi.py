"""Generates the OpenAPI document from the routes' declarations. msgspec makes the schemas."""

import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import Annotated, Any, get_args

import msgspec

from relay.protocol.errors import STATUS
from relay.protocol.schema import JsonObject, doc, schema_of
from relay.server.responses import Problem
from relay.server.routes import parameters
from relay.server.routes.calls import Operation
from relay.server.routes.router import JSON, PROBLEM, Content, Returns, Route, Tag

_DESCRIPTION = (
    "Agents append ACP frames to a session, and clients read them as server-sent events, each once and in "
    "order across reconnects. A relay with no credentials configured ignores the security requirements here. "
    "Every `GET` route also answers `HEAD`."
)
_SECURITY_SCHEMES = {
    "bearer": {
        "type": "http",
        "scheme": "bearer",
        "bearerFormat": "JWT",
        "description": "A token with `exp`, `scope` and `sessions`. A worker shows `agents`, or its key.",
    },
    **{
        scheme: {"type": "apiKey", "in": place, "name": name, "description": f"The same token, {use}."}
        for scheme, place, name, use in (
            ("acsBearer", "header", "x-acs-bearer-token", "as the DataWorks SDKs send it"),
            ("query", "query", "access_token", "for reading only"),
            ("cookie", "cookie", "relay_token", "for reading only"),
        )
    },
    "accessKey": {
        "type": "http",
        "scheme": "ACS3-HMAC-SHA256",
        "description": "A DataWorks request signature, made with a key of `--access-keys`.",
    },
}
_ERRORS_OF_EVERY_ROUTE = ("foreign_origin", "too_slow", "headers_too_large")
_ERRORS_OF_GUARDED_ROUTES = ("bad_request", "unauthorized", "forbidden")
_MEANINGS = {
    "bad_request": "a parameter or the body is wrong, and `detail` says which",
    "invalid_frame": "a frame is not JSON-RPC, and `detail` names its line",
    "unauthorized": "the credential is missing, expired or not valid",
    "forbidden": "the credential lacks the scope, session or agent, whether or not the session exists",
    "foreign_origin": "the relay does not admit this `Host` or `Origin`",
    "not_found": "there is no such session",
    "too_slow": "the headers took longer than `--header-timeout`, or the body longer than `--body-timeout`",
    "bare_session": "the session is written with bare XADD",
    "closed": "the session is closed",
    "exists": "the id is taken",
    "lease_held": "another writer holds the running turn",
    "newer_format": "a newer release wrote the session",
    "not_pending": "there is no such permission request or input request, or it has been answered",
    "not_queued": "the prompt has started, or was never queued",
    "queue_full": "16 prompts wait",
    "session_full": "the session has a million frames, and there is no archive",
    "turn_ended": "the turn is over",
    "turn_running": "a turn is running",
    "deleted": "the session was deleted",
    "too_large": "the body, a frame or the number of frames is over the limit that `detail` names",
    "invalid_reply": "the result does not answer what the agent asked",
    "key_reused": "the `Idempotency-Key` came with another body before",
    "not_offered": "the pool does not offer a value of `config`",
    "unknown_pool": "no worker has served the pool, and no replica declares it",
    "unknown_file": "the prompt names a file that its session does not have",
    "rate_limited": "the subject is over `--max-prompts-per-minute` or `--max-turns-per-subject`",
    "headers_too_large": "the request line and headers are over `--max-header-bytes`",
    "archive_unavailable": "the archive cannot be read",
    "unavailable": (
        "a temporary failure, such as a Redis outage. A write may have been stored, so repeat it with the "
        "same `Idempotency-Key` where the route takes one"
    ),
    "redis_full": "Redis is full, and nothing was stored",
}


def generate(routes: Iterable[Route]) -> JsonObject:
    schemas = _Schemas()
    paths: dict[str, JsonObject] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "acp-relay",
            "version": version("acp-relay"),
            "summary": "Resumable streams of AI agent output",
            "description": _DESCRIPTION,
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        },
        "servers": [{"url": ".", "description": "The relay that served this document."}],
        "tags": [{"name": name} for name in get_args(Tag)],
        "paths": paths,
        "components": {"securitySchemes": _SECURITY_SCHEMES, "schemas": schemas.components},
    }


class _Schemas:
    """Makes the schemas of types, and collects those of structs as components."""

    def __init__(self) -> None:
        self.components: JsonObject = {}

    def of(self, kind: object) -> JsonObject:
        schema: JsonObject = self._gather(schema_of(kind))
        return schema

    def _gather(self, part: object) -> Any:
        if isinstance(part, list):
            return [self._gather(each) for each in part]
        if not isinstance(part, dict):
            return part
        # A default of None only says that the value is optional.
        schema = {
            key: self._gather(value) for key, value in part.items() if (key, value) != ("default", None)
        }
        for name, struct in schema.pop("$defs", {}).items():
            if self.components.setdefault(name, struct) != struct:
                raise TypeError(f"two of the API's structs are named {name}")
        return schema


def _operation(route: Route, schemas: _Schemas) -> JsonObject:
    docs = route.docs
    operation: JsonObject = {"operationId": docs["id"], "tags": [docs["tag"]], "summary": docs["summary"]}
    if "description" in docs:
        operation["description"] = docs["description"]
    operation["security"] = _security(route)
    if found := list(_parameters(route, schemas)):
        operation["parameters"] = found
    if route.body or "content" in docs:
        operation["requestBody"] = _request_body(route, schemas)
    responses = {**_error_responses(route), **docs["responses"]}
    operation["responses"] = {str(each): _response(responses[each], schemas) for each in sorted(responses)}
    return operation


def _scope(route: Route) -> str | None:
    """None if the scope depends on which operation the request chooses."""
    return route.operation.scope if isinstance(route.operation, Operation) else None


def _security(route: Route) -> list[JsonObject]:
    if (scope := _scope(route)) == "public":
        return []
    schemes = ["bearer", "acsBearer"]
    schemes += ["query", "cookie"] if scope in ("read", None) else []
    schemes += ["accessKey"] if route.docs.get("accepts_signature") else []
    return [{scheme: [scope] if scope else []} for scheme in schemes]


def _parameters(route: Route, schemas: _Schemas) -> Iterator[JsonObject]:
    declared, in_path = route.docs.get("parameters", {}), re.findall(r"\{(\w+)\}", route.path)
    for name in in_path:
        yield _parameter(name, "path", schemas.of(declared.get(name) or parameters.PATH[name]))
    for field in msgspec.structs.fields(route.query) if route.query else ():
        default = {} if field.default is None else {"default": field.default}
        yield _parameter(field.encode_name, "query", schemas.of(field.type) | default)
    for name, kind in declared.items():
        if name not in in_path:
            yield _parameter(name, "header", schemas.of(kind))


def _parameter(name: str, place: str, schema: JsonObject) -> JsonObject:
    """A parameter is never null: `X | None` means that it is optional."""
    is_optional = "default" in schema
    match schema:
        case {"anyOf": [inner, {"type": "null"}], **rest}:
            schema, is_optional = inner | rest, True
    parameter = {"name": name, "in": place, "required": not is_optional}
    return parameter | {"description": schema.pop("description")} | _with_example(schema)


def _request_body(route: Route, schemas: _Schemas) -> JsonObject:
    media_types = (JSON, "application/merge-patch+json") if route.method == "PATCH" else (JSON,)
    kinds = route.docs.get("content") or dict.fromkeys(media_types, route.body)
    content = _content(kinds, schemas)
    for media_type in media_types if "example" in route.docs else ():
        content[media_type]["example"] = route.docs["example"]
    # No body at all counts as an empty object.
    struct = msgspec.inspect.type_info(kinds.get(JSON, bytes))
    is_required = isinstance(struct, msgspec.inspect.StructType) and any(f.required for f in struct.fields)
    return {"required": is_required, "content": content}


def _error_responses(route: Route) -> dict[int, Returns]:
    errors = [
        *(() if _scope(route) == "public" else _ERRORS_OF_GUARDED_ROUTES),
        *_ERRORS_OF_EVERY_ROUTE,
        *(["too_large"] if route.body else []),
        *route.docs.get("errors", ()),
    ]
    meanings = dict((each, _MEANINGS[each]) if isinstance(each, str) else each for each in errors)
    responses, content = {}, route.docs.get("error_content", {PROBLEM: Problem})
    for status in {STATUS[code] for code in meanings}:
        codes = [code for code in meanings if STATUS[code] == status]
        headers: dict[str, object] = {"WWW-Authenticate": str} if status == 401 else {}
        if status in (429, 503, 507):
            headers["Retry-After"] = Annotated[int, doc("Seconds to wait before trying again.")]
        description = " ".join(f"`{code}`: {meanings[code]}." for code in codes)
        responses[status] = Returns(description, content, headers)
    return responses


def _response(returns: Returns, schemas: _Schemas) -> JsonObject:
    headers = {name: {"required": True, "schema": schemas.of(kind)} for name, kind in returns.headers.items()}
    parts = {
        "description": returns.description,
        "headers": headers,
        "content": _content(returns.content, schemas),
    }
    return {name: part for name, part in parts.items() if part}


def _content(content: Content, schemas: _Schemas) -> JsonObject:
    return {media_type: _with_example(schemas.of(kind)) for media_type, kind in content.items()}


def _with_example(schema: JsonObject) -> JsonObject:
    """Tools look for the example beside a schema, and not in it."""
    examples = schema.pop("examples", None)
    return {"schema": schema, "example": examples[0]} if examples else {"schema": schema}
