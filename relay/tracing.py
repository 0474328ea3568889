"""OpenTelemetry, which the OTEL_* variables turn on. While it is off, this imports nothing of it."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points, version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

logger = logging.getLogger("relay")

FIELDS = ("traceparent", "tracestate")
"""W3C's, as HTTP headers and in ACP's `_meta`."""

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[!-~][ -~]{0,511}")
_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


def valid(given: Mapping[str, Any]) -> dict[str, str]:
    """The trace context among these, if it is well-formed."""
    parent, state = (str(given.get(name)) for name in FIELDS)
    if not _TRACEPARENT.fullmatch(parent):
        return {}
    has_state = given.get("tracestate") and _TRACESTATE.fullmatch(state)
    return {"traceparent": parent, **({"tracestate": state.strip()} if has_state else {})}


@cache
def tracer() -> "Tracer | None":
    """The tracer of the program's own provider, if the program has set one."""
    exporters, is_off = (
        os.environ.get("OTEL_TRACES_EXPORTER") or "otlp",
        os.environ.get("OTEL_SDK_DISABLED", ""),
    )
    if not any(map(os.environ.get, _SWITCHES)) or exporters == "none" or is_off.lower() == "true":
        return None
    try:
        from opentelemetry import trace

        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider):
            provider = _provider(exporters)
    except ImportError as error:
        logger.warning("OTEL_* asks for traces, but there will be none: %s. Install acp-relay[otel]", error)
        return None
    return provider.get_tracer("acp-relay", version("acp-relay"))


def _provider(exporters: str) -> Any:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "acp-relay"}))
    provider = TracerProvider(resource=resource)
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    for name in map(str.strip, exporters.split(",")):
        name = {"otlp": "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"}.get(name, name)
        if not (found := list(entry_points(group="opentelemetry_traces_exporter", name=name))):
            raise ImportError(f"the exporter {name} is not installed")
        provider.add_span_processor(BatchSpanProcessor(found[0].load()()))
    return provider


def begin(
    name: str,
    parent: Mapping[str, str] | None = None,
    *,
    is_server: bool = False,
    ago: float = 0,
    attributes: Mapping[str, str] | None = None,
    **facts: Any,
) -> "Span | None":
    """Without `parent`, it is a child of the current span. It began `ago` seconds before now.

    `attributes` have the names of a convention, and `facts` get the prefix `relay.`.
    """
    if not (source := tracer()):
        return None
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return source.start_span(
        name,
        TraceContextTextMapPropagator().extract(parent) if parent else None,
        SpanKind.SERVER if is_server else SpanKind.INTERNAL,
        {f"relay.{fact}": value for fact, value in facts.items() if value is not None}
        | dict(attributes or {}),
        start_time=time.time_ns() - int(ago * 1e9),
    )


@contextlib.contextmanager
def span(name: str, parent: Mapping[str, str] | None = None, **options: Any) -> Iterator["Span | None"]:
    """`begin` a span and make it current. An exception's text may hold secrets, so only its type is kept."""
    if not (begun := begin(name, parent, **options)):
        yield None
        return
    from opentelemetry.trace import use_span

    with use_span(begun, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        try:
            yield begun
        except Exception as error:
            fail(begun, str(getattr(error, "code", None) or type(error).__name__))
            raise


def annotate(attributes: Mapping[str, str | None]) -> None:
    """Give the current span those of the attributes that have a value."""
    if tracer():
        from opentelemetry.trace import get_current_span

        get_current_span().set_attributes({name: value for name, value in attributes.items() if value})


def fail(failed: "Span", kind: str) -> None:
    from opentelemetry.trace import StatusCode

    failed.set_status(StatusCode.ERROR)
    failed.set_attribute("error.type", kind)


def carrier() -> dict[str, str]:
    """The current span, for another process."""
    carried: dict[str, str] = {}
    if tracer():
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carried)
    return carried
