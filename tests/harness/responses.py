"""OpenAI's official SDK for Python, as a client of a relay."""

import json

import httpx
import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.harness.streams import parse
from tests.harness.waiting import PATIENCE

_EVENT = TypeAdapter(ResponseStreamEvent)


def sdk(relay, key="not-a-key", **options):
    http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    return openai.AsyncOpenAI(
        base_url=f"{relay.url}/v1/openai", api_key=key, timeout=PATIENCE, http_client=http, **options
    )


async def events_of(stream):
    """The events as they were sent. The SDK reads them leniently, so this holds each to its declared type."""
    events = [event.to_dict(warnings=False) async for event in await stream]
    for event in events:
        _EVENT.validate_python(event)
    return events


async def retrieved(client, response_id):
    found = (await client.responses.with_raw_response.retrieve(response_id)).content
    Response.model_validate_json(found)
    return json.loads(found)


async def raw_replay(relay, response_id, **query):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=PATIENCE) as http:
        sent = await http.get(
            f"{relay.url}/v1/openai/responses/{response_id}", params={"stream": "true", **query}
        )
    events = [event for event in parse(sent.content) if event.name != "comment"]
    assert [event.name for event in events] == [event.json["type"] for event in events]
    return [event.json for event in events]


def outline(response):
    """Each output item's type, with its text or its name."""
    items = response["output"] if isinstance(response, dict) else response.to_dict(warnings=False)["output"]
    return [
        (
            item["type"],
            item.get("name") or "".join(part["text"] for part in item.get("content") or item["summary"]),
        )
        for item in items
    ]
