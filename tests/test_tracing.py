"""One trace from a request to an agent's tool calls, as an OTLP receiver gets it."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from relay import Settings, tracing
from relay.agents.ag_ui.endpoint import AgUiEndpoint
from relay.agents.ai_sdk.endpoint import AiSdkEndpoint
from tests.harness.canned import HEAD, endpoint
from tests.harness.model_server import KEY, ModelServer, delta
from tests.harness.talking import Chat, choose, new_pool, start_coder, start_worker, working
from tests.harness.waiting import eventually

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "shop=1"}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bytes += body
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            [service] = [
                each.value.string_value for each in batch.resource.attributes if each.key == "service.name"
            ]
            self.server.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.end_headers()


@pytest.fixture
def receiver(stack):
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Receiver))
    server.spans, server.bytes = [], b""
    endpoint = f"http://127.0.0.1:{server.server_port}"
    server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "50", "no_proxy": "*"}
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    stack.callback(server.shutdown)
    return server


def facts(span):
    def plain(value):
        return value.string_value or value.int_value or [plain(each) for each in value.array_value.values]

    return {each.key: plain(each.value) for each in span.attributes}


@pytest.mark.slow
async def test_a_models_turn_names_the_model(stack, relay, receiver):
    async with ModelServer().listening() as server:
        server.script = [[delta("stop", content="Hello") | {"model": "small-2"}]]
        settings = {"url": relay.url, "openai": server.url, "env": receiver.env | {"OPENAI_API_KEY": KEY}}
        await asyncio.to_thread(start_worker, stack, None, pool := new_pool(), [], **settings)
        assert await (await Chat.create(relay, pool)).say("Hi") == ("Hello", "end_turn")
    [turn] = await eventually(lambda: [facts(span) for _, span in receiver.spans if span.name == "turn"])
    assert (turn["gen_ai.request.model"], turn["gen_ai.response.model"]) == ("small", "small-2")


@pytest.mark.slow
async def test_one_trace_has_the_request_the_queue_the_turn_and_its_tool_calls(stack, redis, receiver):
    relay = stack.relay(redis, env=receiver.env)
    worker = start_coder(
        stack, redis, new_pool(), "counts", setup="true", env=receiver.env | {"OTEL_SERVICE_NAME": "coder"}
    )
    chat = await Chat.create(relay, worker.pool)
    turn = (await chat.post("prompt", HEADERS, prompt="use execute")).json()["turn"]
    await chat.must("reply", id=(await chat.question())["id"], result=choose("once"))
    await chat.finish()
    assert worker.stop() == 0
    await eventually(lambda: len(receiver.spans) >= 7)

    spans = {span.name: span for _, span in receiver.spans}
    names = {span.span_id.hex(): span.name for span in spans.values()} | {CALLER: "the caller"}
    assert sorted(
        (service, span.name, names[span.parent_span_id.hex()]) for service, span in receiver.spans
    ) == [
        ("acp-relay", "prompt", "the caller"),
        ("coder", "queue", "prompt"),
        ("coder", "setup", "start the agent"),
        ("coder", "start the agent", "turn"),
        ("coder", "tool call", "turn"),
        ("coder", "turn", "prompt"),
        ("coder", "wait for a person", "turn"),
    ]
    assert {(span.trace_id.hex(), span.trace_state) for span in spans.values()} == {(TRACE, "shop=1")}
    wanted = {"session": chat.session, "agent": worker.pool, "turn": turn, "outcome": "end_turn"}
    assert facts(spans["turn"]) == {f"relay.{name}": value for name, value in wanted.items()} | {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": worker.pool,
        "gen_ai.conversation.id": chat.session,
        "gen_ai.response.finish_reasons": ["end_turn"],
        "gen_ai.usage.input_tokens": 110,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 100,
    }
    assert facts(spans["tool call"]) == {
        "relay.tool_call": "t",
        "relay.tool_kind": "execute",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.call.id": "t",
        "gen_ai.tool.name": "execute",
    }
    assert [event.name for event in spans["turn"].events] == ["first token"]
    assert not any(text in receiver.bytes for text in (b"use execute", b"A tool to"))


async def test_the_agent_gets_the_turns_span_and_a_failure_marks_it(stack, redis, relay, receiver):
    start_worker(stack, redis, pool := new_pool(), env=receiver.env)
    chat = await Chat.create(relay, pool)
    meta = (await chat.facts(_meta=HEADERS))["meta"]
    await chat.say("crash")
    first, failed = await eventually(
        lambda: (found := [s for _, s in receiver.spans if s.name == "turn"])[1:] and found
    )
    assert meta == {"traceparent": f"00-{TRACE}-{first.span_id.hex()}-01", "tracestate": "shop=1"}
    assert (failed.status.code, facts(failed)["error.type"]) == (
        failed.status.STATUS_CODE_ERROR,
        "agent_error",
    )


async def test_with_tracing_off_only_a_valid_context_is_passed_on(stack, redis, relay):
    start_worker(stack, redis, pool := new_pool())
    chat = await Chat.create(relay, pool)
    for headers, meta in ((HEADERS, HEADERS), ({"traceparent": "nonsense", "tracestate": "a=b"}, None)):
        await chat.post("prompt", headers, prompt="tell me")
        assert json.loads((await chat.finish())[0])["meta"] == meta


@pytest.fixture
def exported(monkeypatch):
    """The spans of workers in this process, whose global provider stays as it is."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "tracer", lambda: provider.get_tracer("test"))
    return exporter


async def gen_ai(exported, name, count=1):
    """The GenAI attributes of the spans with that name, once there are so many."""
    await eventually(lambda: sum(each.name == name for each in exported.get_finished_spans()) >= count)
    spans = exported.get_finished_spans()
    assert "Private" not in "".join(each.to_json() for each in spans)
    found = [
        {key: value for key, value in each.attributes.items() if key.startswith("gen_ai.")}
        for each in spans
        if each.name == name
    ]
    known = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert {key for each in found for key in each} <= known
    return [{key.removeprefix("gen_ai."): value for key, value in each.items()} for each in found]


def of_turn(chat, pool):
    return {"operation.name": "invoke_agent", "agent.name": pool, "conversation.id": chat.session}


def of_tool(call_id, name):
    return {"operation.name": "execute_tool", "tool.call.id": call_id, "tool.name": name}


async def test_a_suspended_turns_spans_count_each_token_once(redis, relay, exported):
    async def answer(turn):
        await turn.text("Private")
        if not turn.answers:
            await turn.usage(input_tokens=100, output_tokens=10, thought_tokens=4, cached_write_tokens=60)
            await turn.suspend({"toolCallId": "ask", "title": "Private"})
        await turn.usage(input_tokens=7, output_tokens=1)
        call = {"sessionUpdate": "tool_call", "title": "Private", "rawInput": "Private"}
        await turn.update(call | {"toolCallId": "a"})
        await turn.update({"sessionUpdate": "tool_call_update", "toolCallId": "a", "name": "find_order"})
        await turn.update(call | {"toolCallId": "b", "name": "cat Private", "kind": "a Private kind"})

    async with working(redis, pool := new_pool(), answer):
        chat = await Chat.create(relay, pool)
        await chat.prompt("Private")
        await chat.must("reply", id=(await chat.question())["id"], result=choose("allow"))
        first, second = await gen_ai(exported, "turn", 2)
    assert first == of_turn(chat, pool) | {
        "usage.input_tokens": 100,
        "usage.output_tokens": 10,
        "usage.reasoning.output_tokens": 4,
        "usage.cache_creation.input_tokens": 60,
    }
    counted = {"usage.input_tokens": 7, "usage.output_tokens": 1}
    assert second == of_turn(chat, pool) | counted | {"response.finish_reasons": ("end_turn",)}
    assert await gen_ai(exported, "tool call") == [of_tool("a", "find_order"), of_tool("b", "other")]


AG_UI_RUN = [
    {"type": "TOOL_CALL_START", "toolCallId": "a", "toolCallName": "find_order"},
    {"type": "TOOL_CALL_ARGS", "toolCallId": "a", "delta": '"Private"'},
    {"type": "TOOL_CALL_END", "toolCallId": "a"},
    {"type": "TOOL_CALL_RESULT", "toolCallId": "a", "messageId": "m", "content": "Private"},
    {"type": "RUN_FINISHED", "usage": [{"inputTokens": 30, "outputTokens": 2, "cachedInputTokens": 20}]},
]
AI_SDK_CHUNKS = [
    {"type": "tool-input-available", "toolCallId": "a", "toolName": "find_order", "input": "Private"},
    {"type": "tool-output-error", "toolCallId": "a", "errorText": "Private"},
    {"type": "finish"},
]
AI_SDK_RUN = HEAD + "".join(f"data: {json.dumps(each)}\n\n" for each in AI_SDK_CHUNKS).encode()
AG_UI_USAGE = {"usage.input_tokens": 30, "usage.output_tokens": 2, "usage.cache_read.input_tokens": 20}


@pytest.mark.parametrize(
    ("kind", "run", "usage"),
    [(AgUiEndpoint, AG_UI_RUN, AG_UI_USAGE), (AiSdkEndpoint, AI_SDK_RUN, {})],
    ids=["AG-UI", "AI SDK"],
)
async def test_an_endpoints_spans_name_its_tools(redis, relay, exported, monkeypatch, kind, run, usage):
    monkeypatch.setenv("no_proxy", "*")
    async with endpoint(run) as (url, _):
        worker = kind(pool := new_pool(), Settings(redis=redis.url, **{kind.setting: url}))
        worker._dispatcher.serve_until_signal = worker._dispatcher.serve
        serving = asyncio.create_task(worker.run())
        try:
            chat = await Chat.create(relay, pool)
            await chat.prompt("Private")
            [turn] = await gen_ai(exported, "turn")
        finally:
            worker._dispatcher.stop()
            await serving
    assert turn == of_turn(chat, pool) | usage | {"response.finish_reasons": ("end_turn",)}
    assert await gen_ai(exported, "tool call") == [of_tool("a", "find_order")]
