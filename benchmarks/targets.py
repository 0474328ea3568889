"""What the relay aims for. A ratio is of medians within one run."""

from benchmarks.results import number, table

CPU = "CPU µs/frame"
FEW, MANY, FANOUT = "Tokens, 100 sessions", "Tokens, 2,000 sessions", "Fan-out, 1,000 readers"
REPLAY, LONG, IDLE = "Replay, 100,000 frames", "Replay, 1,000,000 frames", "Idle readers"
LIST, CONNECTIONS = "List among 200,000 sessions", "Redis connections"
MOVING, ARCHIVED, COSTS = (
    "Archiving 1,000 sessions",
    "Archived replay, 1,000,000 frames",
    "Archive, CPU ms for each",
)
SLOW, RECONNECT = "Tokens, 200 frames/s", "5,000 readers reconnect"
WORKER = "A worker's tokens, 50 chats"
MESSAGE, FIRST_TOKEN = "One more message after 200 turns", "First token after 50 turns"
DELTAS, OPENING = "2,000 STATE_DELTAs", "Opening 1,100 turns by AG-UI"
SNAPSHOTS, APPROVALS = "An endpoint's log of 100 turns", "300 approvals of one turn"
TURNS, RESUMING = "The last 20 of 1,000 turns", "1,000 list streams, 10,000 changes behind"
SEARCH = "Search through 1,000 archived chats"
MEMORY = "A replica's memory"
WEBHOOKS = "Webhooks, 100 turns/s"
PORTABILITY = "Many sessions, by the commands"
CRASH, HAND_OVER, STEP = "Going on after a crash", "Going on after a hand-over", "A step of one token"
CHATS, FEW_CHATS, TURN_CPU = "50 chats at once", "10 chats at once", "CPU ms/turn"
LONE, ONE_TOKEN = "First token of a lone new chat", "A turn of one token"
SHARDS, SHORT_SHARDS = "50 chats on a Cluster", "50 chats on a Cluster, turns of one token"
JOINING = (
    "In whole chats, the relay joins text while its worker is busy, unless `RELAY_JOIN_TEXT=false`."
    " The peers do not join text."
)


def after(turns):
    return f"{CHATS}, after {turns} turns"


WHOLE_CHATS = (CHATS, after(50), after(500), FEW_CHATS, LONE, ONE_TOKEN, SHARDS, SHORT_SHARDS)
"""The headline of the report."""


def sized(work, scale):
    return work if scale == 1 else f"{work}, at {scale} times the size"


# fmt: off
# What it is; the bound; the figure; and the figure that it is divided by, if any.
AT_MOST = [
    *((f"A turn: CPU, times that of {peer}", bound, (CHATS, "relay", TURN_CPU), (CHATS, peer, TURN_CPU))
      for peer, bound in (("plain route", 2), ("resumable-stream", 1))),
    *((f"The same after {turns} turns, times that of plain route", 2.3, (after(turns), "relay", TURN_CPU),
       (after(turns), "plain route", TURN_CPU)) for turns in (50, 500)),
    ("The same with the worker on HTTP", 2.7, (CHATS, "relay, worker on HTTP", TURN_CPU),
     (CHATS, "plain route", TURN_CPU)),
    ("A turn among 10 chats: CPU, times Aegra's", 0.3, (FEW_CHATS, "relay", TURN_CPU),
     (FEW_CHATS, "Aegra", TURN_CPU)),
    (f"{LONE}, times resumable-stream's", 2, (LONE, "relay", "ms"), (LONE, "resumable-stream", "ms")),
    (f"{ONE_TOKEN}: scripts", 8, (ONE_TOKEN, "relay", "scripts")),
    ("A token among 50 chats: bytes of Redis's memory", 140, (CHATS, "relay", "Redis bytes/token")),
    *((f"To {verb} 10,000 sessions: peak memory, times that of 1,000", 1.5,
       (PORTABILITY, f"{verb} 10,000", "peak MiB"), (PORTABILITY, f"{verb} 1,000", "peak MiB"))
      for verb in ("export", "import", "erase")),
    ("Tokens, 100 sessions: CPU, times Nchan's", 0.4, (FEW, "relay", CPU), (FEW, "Nchan", CPU)),
    ("Tokens, 2,000 sessions: CPU, times Nchan's", 0.4, (MANY, "relay", CPU), (MANY, "Nchan", CPU)),
    *((f"{work}: with the writer, times Nchan's", 0.6, (work, "relay", "with the writer"),
       (work, "Nchan", "with the writer")) for work in (FEW, MANY)),
    ("Tokens, 100 sessions: p99, ms", 15, (FEW, "relay", "p99 ms")),
    ("Tokens, 2,000 sessions: p99, ms", 15, (MANY, "relay", "p99 ms")),
    ("Tokens at 200 frames/s: p50, times Nchan's", 1, (SLOW, "relay", "p50 ms"), (SLOW, "Nchan", "p50 ms")),
    ("POST, 100 sessions: CPU, times Nchan's", 1, (FEW, "relay, POST", CPU), (FEW, "Nchan", CPU)),
    ("POST, 2,000 sessions: CPU, times Nchan's", 1, (MANY, "relay, POST", CPU), (MANY, "Nchan", CPU)),
    ("Fan-out: CPU, times Nchan's", 0.9, (FANOUT, "relay", CPU), (FANOUT, "Nchan", CPU)),
    *((f"{name}, {work}: CPU, times native", 1.5, (f"Dialects, {work}", name, CPU),
       (f"Dialects, {work}", "native", CPU))
      for name in ("AI SDK", "AG-UI", "OpenAI") for work in ("tokens", "fan-out")),
    ("Idle: memory, times Nchan's", 1, (IDLE, "relay", "KiB/reader"), (IDLE, "Nchan", "KiB/reader")),
    ("Idle: % of a core", 2, (IDLE, "relay", "% of a core")),
    ("5,000 readers reconnect: all live, s", 5, (RECONNECT, "relay", "all live, s")),
    ("The same, times Nchan's", 2, (RECONNECT, "relay", "all live, s"), (RECONNECT, "Nchan", "all live, s")),
    ("Cost of a frame at 20 times the sessions", 1.5, (MANY, "relay", CPU), (FEW, "relay", CPU)),
    ("Cost of a frame at 10 times the readers", 1.5, (FANOUT, "relay", CPU),
     ("Fan-out, 100 readers", "relay", CPU)),
    ("Cost of a frame at 10 times the history", 1.5, (LONG, "relay", CPU), (REPLAY, "relay", CPU)),
    ("Tokens beside a replay: p99, ms", 50, ("Tokens beside a replay", "relay", "p99 ms")),
    ("Last turn of a million frames: first frame, ms", 100, (LONG, "relay", "last turn, first frame ms")),
    ("Redis connections, 2,000 readers over 10", 1, (CONNECTIONS, "relay", "2,000 readers"),
     (CONNECTIONS, "relay", "10 readers")),
    ("List, 8,000 match: ms", 50, (LIST, "middling-* (8,000)", "ms")),
    ("List, the oldest 9,000 match: ms", 50, (LIST, "dormant-* (9,000)", "ms")),
    ("Search, cold: ms", 2000, (SEARCH, "among 200,000", "cold ms")),
    *((f"Search, then ms, {name}", 50, (SEARCH, "among 200,000", f"then ms, {name}"))
      for name in ("a word that no chat has", "two words of every chat")),
    *((f"Search among 10 times the sessions: {name}", 1.2, (SEARCH, "among 200,000", name),
       (SEARCH, "among 20,000", name)) for name in ("cold ms", "then ms, a word that no chat has")),
    *((f"Search, a new message {where}: found after, s", 2,
       (SEARCH, f"a new message {where}", "found on two replicas after, s"))
      for where in ("in an old chat", "in a new chat")),
    ("Longest script, ms", 100, ("Longest script", "any", "ms")),
    ("Tap: added to a message, ms", 1, ("Tap, median round trip", "relay", "added to a message, ms")),
    ("Archived session: bytes in Redis", 2000, (MOVING, "relay", "after")),
    ("The same, as the chart's Redis is set", 2000, (MOVING, "relay", "after, as the chart's Redis is set")),
    ("Archived token: bytes in the bucket", 20, (MOVING, "relay", "bucket bytes/frame")),
    ("Archived last turn: first frame, ms", 100, (ARCHIVED, "archive", "last turn, first frame ms")),
    ("Archived last turn: requests", 2, (ARCHIVED, "archive", "its requests")),
    ("Tokens beside archiving: p99, ms", 50, (MOVING, "relay", "live p99 ms")),
    ("Longest script while archiving, ms", 20, (MOVING, "relay", "longest script ms")),
    *((f"{TURNS}, {where}: {measure}", bound, (TURNS, f"{where}, fresh", measure))
      for measure in ("in a row, ms", "branched, ms") for where, bound in (("Redis", 100), ("archive", 250))),
    ("Suspended turns not run exactly once", 0, ("Suspended turns", "relay", "not run exactly once")),
    ("Redis commands, 10,000 suspended turns over 1", 1.2, ("Suspended turns", "relay", "10,000 wait"),
     ("Suspended turns", "relay", "Redis commands/s, 1 waits")),
    ("2,000 list streams: % of a core", 5, ("2,000 list streams", "relay", "% of a core")),
    ("2,000 list streams: p99, ms", 2000, ("2,000 list streams", "relay", "p99 ms")),
    ("A worker's token over HTTP: CPU, times over Redis", 1.35, (WORKER, "HTTP", "CPU µs/token"),
     (WORKER, "Redis", "CPU µs/token")),
    ("A worker's token over HTTP: p99, ms", 20, (WORKER, "HTTP", "p99 ms")),
    ("From a turn's end to its webhook: p99, ms", 1000, (WEBHOOKS, "relay", "p99 ms")),
    ("Ended turns with no webhook", 0, (WEBHOOKS, "relay", "missing")),
    ("1,000 idle workers: % of a replica's core", 5, ("1,000 idle workers", "relay", "% of a core")),
    ("Ten times maxmemory: refused appends", 0, ("Ten times maxmemory", "relay", "refused appends")),
    ("Ten times maxmemory: sessions not whole", 0, ("Ten times maxmemory", "relay", "sessions not whole")),
    *((f"Cost of a {work} at 10 times the archive", 1.2, (COSTS, "10,000 sessions", work),
       (COSTS, "1,000 sessions", work)) for work in ("move", "read", "sweep")),
]
AT_LEAST = [
    ("Archived session: times less Redis", 100, (MOVING, "relay", "Redis bytes/session before"),
     (MOVING, "relay", "after")),
    ("Archived replay: times Redis's rate", 1, (ARCHIVED, "archive", "frames/s"),
     (ARCHIVED, "Redis", "frames/s")),
    ("Replay: frames/s", 150_000, (REPLAY, "relay", "frames/s")),
    ("Replay: times Nchan's rate", 30, (REPLAY, "relay", "frames/s"), (REPLAY, "Nchan", "frames/s")),
    ("Replay: times a bare XRANGE", 0.5, (REPLAY, "relay", "frames/s"), (REPLAY, "bare XRANGE", "frames/s")),
    ("Archived replay: times a bare XRANGE", 0.75, (ARCHIVED, "archive", "frames/s"),
     (ARCHIVED, "bare XRANGE", "frames/s")),
    ("Replay: times the baseline's rate", 5, (REPLAY, "relay", "frames/s"), (REPLAY, "baseline", "frames/s")),
    ("Replay: DataWorks over native", 0.5, (REPLAY, "relay, DataWorks", "frames/s"),
     (REPLAY, "relay", "frames/s")),
    ("One Publisher: frames/s", 20_000, ("One Publisher", "relay", "frames/s")),
]
# The work; the measure; the bound; and the sizes at which it holds. It holds for each case of the work.
# A cost that is "in proportion" or "the same" may be a fifth more, since ratios move that much between runs.
EACH_AT_MOST = [
    (MESSAGE, "times the text", 3, (1, 10)),
    (FIRST_TOKEN, "times a new chat's", 1.5, (1, 10)),
    (DELTAS, "replica stall ms", 50, (1, 10)),
    (DELTAS, "worker stall ms", 50, (1, 10)),
    (OPENING, "Redis CPU ms", 200, (1,)),
    (OPENING, "Redis CPU ms", 2000, (10,)),
    (OPENING, "replica stall ms", 50, (1, 10)),
    (OPENING, "messages missing", 0, (1, 10)),
    (SNAPSHOTS, "second half over first", 1.2, (1, 10)),
    (MEMORY, "peak MiB", 400, (1, 10)),
    (MEMORY, "not served whole", 0, (1, 10)),
    (APPROVALS, "an approval, times that in a tenth as many", 1.2, (1, 10)),
    (RESUMING, "CPU s", 2, (1,)),
    (RESUMING, "CPU s", 20, (10,)),
    (RESUMING, "replica stall ms", 50, (1, 10)),
    (TURNS, "times as long", 1.2, (1, 10)),
    (CRASH, "worst beyond the lease, s", 2, (1,)),
    (HAND_OVER, "worst s", 1, (1,)),
]
# fmt: on


def _for_each_case(results):
    for work, measure, bound, scales in EACH_AT_MOST:
        for name in (sized(work, scale) for scale in scales):
            for case in results.values.get(name, ()):
                yield f"{name}; {case}: {measure}", bound, (name, case, measure)


def verdicts(results):
    """A table of the targets that these results bear on."""
    rows = []
    at_most = [*AT_MOST, *_for_each_case(results)]
    for word, sign, targets in (("at most", 1, at_most), ("at least", -1, AT_LEAST)):
        for what, bound, figure, *divisor in targets:
            try:
                value = results.median(*figure) / (results.median(*divisor[0]) if divisor else 1)
            except KeyError:
                continue
            met = sign * value <= sign * bound
            rows.append([what, f"{word} {bound:,}", number(value), "met" if met else "**missed**"])
    return table(["Target", "Bound", "Measured", ""], rows)
