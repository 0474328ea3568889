"""Writes the Grafana dashboard that the chart and Compose share. After a change: python helm/dashboard.py"""

import re
import string
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.builders.common import ReduceDataOptions, VizLegendOptions, VizTooltipOptions
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as models

TARGET = Path(__file__).parent / "acp-relay/files/dashboard.json"
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")


def rate(counter, by=""):
    return f"sum by ({by}) (rate({counter}[$__rate_interval]))"


def quantiles(histogram):
    return {
        f"p{share}": f"histogram_quantile({share / 100}, {rate(histogram + '_bucket', 'le')})"
        for share in (50, 99)
    }


def by_pool(counter, by=""):
    return f"max by (agent{by and ', ' + by}) (rate({counter}[$__rate_interval]))"


def pool_quantiles(histogram):
    buckets = by_pool(histogram + "_bucket", "le")
    return {f"{{{{agent}}}} p{share}": f"histogram_quantile({share / 100}, {buckets})" for share in (50, 90)}


def query(legend, expression, letter):
    scoped = re.sub(r"\b(relay|process)_\w+", r'\g<0>{namespace=~"$namespace", job=~"$job"}', expression)
    return prometheus.Dataquery().expr(scoped.replace("by () ", "")).legend_format(legend).ref_id(letter)


def figure(title, unit, expression, *steps):
    """`steps` are a colour, then each value from which another colour holds, with that colour."""
    first, *rest = steps or ["text"]
    levels = [models.Threshold(value, colour) for value, colour in [(None, first), *rest]]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(levels)
    panel = stat.Panel().title(title).unit(unit).datasource(SOURCE).thresholds(thresholds)
    panel.reduce_options(ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.with_target(query(title, expression, "A").instant()).span(4).height(4)


def graph(title, about, unit, lines):
    panel = timeseries.Panel().title(title).description(about).unit(unit).datasource(SOURCE).min(0)
    panel.legend(VizLegendOptions().show_legend(True).placement(common.LegendPlacement.BOTTOM))
    panel.tooltip(VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI).sort(common.SortOrder.DESCENDING))
    for letter, (legend, expression) in zip(string.ascii_uppercase, lines.items(), strict=False):
        panel.with_target(query(legend, expression, letter))
    return panel.span(8).height(8)


# fmt: off
def rows():
    """Every replica sees the same Redis, turns and pools, so those take max where the rest take sum."""
    yield "Now", [
        figure("Replicas", "none", "count(relay_open_streams)"),
        figure("Open streams", "short", "sum(relay_open_streams)"),
        figure("Frames out", "ops", rate("relay_frames_out_total")),
        figure("Redis answers", "bool_yes_no", "min(relay_redis_up)", "red", (1, "green")),
        figure("Redis persists", "bool_yes_no", "min(relay_redis_persistence_ok)", "red", (1, "green")),
        figure("Redis may evict", "bool_yes_no", "max(relay_redis_eviction_enabled)", "green", (1, "red")),
    ]
    yield "Streams", [
        graph("Open streams", "For each replica.", "short", {"{{instance}}": "relay_open_streams"}),
        graph("Delivery delay", "From an append to the live readers' sockets.", "s",
              quantiles("relay_delivery_delay_seconds")),
        graph("Resumes and losses", "A gap or a reset tells a reader that frames are gone.", "ops", {
            "resumes": rate("relay_resumes_total"),
            "gaps": rate("relay_gaps_total"),
            "resets": rate("relay_resets_total"),
            "slow readers": rate("relay_slow_readers_total"),
        }),
        graph("Frames", "Writers that go straight to Redis are not counted in.", "ops",
              {"in": rate("relay_frames_in_total"), "out": rate("relay_frames_out_total")}),
        graph("Bytes", "Writers that go straight to Redis are not counted in.", "Bps",
              {"in": rate("relay_in_bytes_total"), "out": rate("relay_out_bytes_total")}),
        graph("Ended streams", "By reason.", "ops",
              {"{{reason}}": rate("relay_stream_ends_total", "reason") + " > 0"}),
    ]
    yield "Turns and workers", [
        graph("Ended turns", "By stop reason, whoever wrote them.", "ops",
              {"{{reason}}": "max by (reason) (rate(relay_turns_total[$__rate_interval])) > 0"}),
        graph("Waiting prompts", "The pool * stands for all names that no worker serves.", "short",
              {"{{agent}}": "max by (agent) (relay_waiting_prompts)"}),
        graph("Wait for a worker", "The age of the oldest prompt that still waits.", "s",
              {"{{agent}}": "max by (agent) (relay_oldest_prompt_seconds)"}),
        graph("Workers", "Those that take prompts, and those that are refused or cut off.", "short", {
            "{{agent}}": "max by (agent) (relay_workers)",
            "{{agent}} unready": "sum by (agent) (1 - relay_worker_redis_up)",
        }),
        graph("Running turns", "Prompts wait once a pool is at its limit.", "short", {
            "{{agent}}": "sum by (agent) (relay_worker_running_turns)",
            "{{agent}} waiting for a person": "sum by (agent) (relay_worker_waiting_turns)",
            "{{agent}} limit": "sum by (agent) (relay_worker_max_turns)",
        }),
        graph("Time to take a prompt", "From a prompt to the start of its turn.", "s",
              quantiles("relay_worker_prompt_wait_seconds")),
    ]
    yield "Pools", [
        graph("Turns by outcome", "Sessions with no pool have no name here.", "ops",
              {"{{agent}} {{outcome}}": by_pool("relay_pool_turns_total", "outcome") + " > 0"}),
        graph("Time to the first token", "With the wait for a worker, and without that for a person.", "s",
              pool_quantiles("relay_pool_first_token_seconds")),
        graph("Length of a turn", "From its start to its ending.", "s",
              pool_quantiles("relay_pool_turn_seconds")),
        graph("Wait for a person", "Of the turns that asked.", "s",
              pool_quantiles("relay_pool_person_wait_seconds")),
        graph("Retries", "Turns that went on to another worker. A hand-over is part of a deploy.", "ops",
              {"{{agent}} {{cause}}": by_pool("relay_pool_retries_total", "cause")}),
        graph("Model tokens", "As agents report them at a turn's end.", "ops",
              {"{{agent}} {{kind}}": by_pool("relay_pool_tokens_total", "kind")}),
        graph("Frames stored", "By every kind of writer.", "ops",
              {"{{agent}}": by_pool("relay_pool_frames_total")}),
    ]
    yield "Redis", [
        graph("Redis memory", "Of the fullest primary. A limit of 0 means none.", "bytes",
              {"used": "max(relay_redis_memory_used_bytes)", "limit": "max(relay_redis_memory_max_bytes)"}),
        graph("Redis latency", "As the replicas see it.", "s", quantiles("relay_redis_call_seconds")),
        graph("Failures", "Calls to Redis, and the HTTP appends among them.", "ops",
              {"calls": rate("relay_redis_errors_total"), "appends": rate("relay_append_failures_total")}),
        graph("Redis replicas", "Each write waits for those in sync. With none, it has one copy.", "short", {
            "{{primary}} known": "max by (primary) (relay_redis_replicas)",
            "{{primary}} in sync": "min by (primary) (relay_redis_in_sync_replicas)",
        }),
    ]
    yield "Archive", [
        graph("Archive backlog", "Moves and erasures that are due, and replicas that can do none.", "short", {
            "due": "max(relay_archive_backlog)",
            "replicas without the bucket": "sum(1 - relay_archive_up)",
        }),
        graph("Archive delay", "How long the oldest of them has been due.", "s",
              {"oldest": "max(relay_archive_backlog_seconds)"}),
        graph("Frames moved", "From Redis to the bucket.", "ops",
              {"moved": rate("relay_archive_moved_frames_total")}),
        graph("Segments", "A read is one that the replica's cache did not have.", "ops", {
            "read": rate("relay_archive_segment_reads_total"),
            "objects erased": rate("relay_archive_erased_objects_total"),
        }),
        graph("Archive failures", "By kind of work. Each is tried again.", "ops",
              {"{{work}}": rate("relay_archive_failures_total", "work")}),
        graph("Damaged segments", "Each gave a reader a gap.", "ops",
              {"damaged": rate("relay_archive_damaged_segments_total")}),
        graph("Redis owns the bucket", "If not, nothing is moved or erased.", "bool_yes_no",
              {"owner": "min(relay_archive_owner)"}),
        graph("Restore needed", "Redis is empty beside a bucket with sessions.", "bool_yes_no",
              {"needed": "max(relay_restore_needed)"}),
    ]
    yield "Webhooks", [
        graph("Webhook backlog", "Those that the receiver has yet to take.", "short",
              {"waiting": "max(relay_webhook_backlog)"}),
        graph("Webhook delay", "The age of the oldest of them. After a day it is given up.", "s",
              {"oldest": "max(relay_webhook_backlog_seconds)"}),
        graph("Webhook requests", "By outcome, and the webhooks that were given up.", "ops", {
            "{{outcome}}": rate("relay_webhook_attempts_total", "outcome"),
            "given up, {{cause}}": rate("relay_webhooks_given_up_total", "cause"),
        }),
    ]
    yield "Processes", [
        graph("Refusals", "By cause.", "reqps",
              {"{{cause}}": rate("relay_refusals_total", "cause") + " > 0"}),
        graph("Event-loop lag", "It grows when a replica is short of CPU.", "s",
              quantiles("relay_event_loop_lag_seconds")),
        graph("Versions", "Replicas that run each release.", "short",
              {"{{version}}": "count by (version) (relay_build_info)"}),
        graph("CPU", "Each process can use one core. Agents are not counted.", "percentunit",
              {"{{instance}}": rate("process_cpu_seconds_total", "instance")}),
        graph("Memory", "Agents are not counted.", "bytes",
              {"{{instance}}": "process_resident_memory_bytes"}),
        graph("Watched sessions", "Those with a reader on the replica.", "short",
              {"{{instance}}": "relay_watched_sessions"}),
        graph("Crashed tasks", "Background tasks of replicas and workers. Each is started again.", "ops",
              {"{{task}}": rate("relay_task_failures_total", "task") + " or on () vector(0)"}),
    ]


# fmt: on


def choice(label, among):
    variable = dashboard.QueryVariable(label).label(label.title()).datasource(SOURCE)
    variable.query(f"label_values({among}, {label})").refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return variable


def render():
    board = dashboard.Dashboard("ACP relay").uid("acp-relay").tags(["acp-relay"])
    board.refresh("30s").time("now-1h", "now").tooltip(models.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
    # Outside Kubernetes there is no namespace, which .* matches too. A job is always one relay's.
    board.with_variable(choice("namespace", "relay_build_info").include_all(True).all_value(".*"))
    board.with_variable(choice("job", 'relay_build_info{namespace=~"$namespace"}'))
    for title, panels in rows():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels, 1):
        panel.id_val = number
    for variable in built.templating.list_val:
        variable.id_val = variable.name
    return JSONEncoder(sort_keys=True, indent=1).encode(built) + "\n"


if __name__ == "__main__":
    TARGET.write_text(render())
