"""python -m benchmarks [SCENARIO ...]"""

import argparse
import functools
import gc
import os
import resource
import signal
import time
from pathlib import Path

import uvloop

from benchmarks import (
    archive,
    conversations,
    crowds,
    history,
    listing,
    live,
    long_chats,
    memory,
    plot,
    portability,
    publishing,
    replicas,
    resuming,
    retries,
    scripts,
    searching,
    targets,
    webhooks,
    workers,
)
from benchmarks.results import Results
from benchmarks.whole_chats import scenarios as whole_chats

FOLDER = Path(__file__).with_name("results")
OPEN_FILES = 16_384

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        *(whole_chats.chats, whole_chats.older_chats, whole_chats.few_chats, whole_chats.lone_chat),
        *(whole_chats.round_trips, whole_chats.shards),
        *(
            live.tokens,
            live.delay,
            live.fanout,
            live.dialects,
            history.replay,
            history.long,
        ),
        *(archive.moving, archive.archived, archive.scaling, archive.overflow),
        *(conversations.suspended, conversations.sidebars),
        *(crowds.idle, crowds.reconnect, crowds.connections),
        *(listing.listing, scripts.scripts, publishing.publisher, publishing.tap),
        searching.search,
        replicas.replicas,
        workers.workers,
        retries.retries,
        webhooks.webhooks,
        portability.portability,
    )
}
SCALED = (
    *(long_chats.message, long_chats.first_token, long_chats.deltas, long_chats.opening),
    *(long_chats.snapshots, long_chats.approvals, long_chats.turns, resuming.resuming),
    *(memory.readers, memory.screenshots, memory.stalled, memory.posts),
)
for scenario in SCALED:
    SCENARIOS[scenario.__name__] = base = functools.partial(scenario, scale=1)
    SCENARIOS[f"{scenario.__name__}_x10"] = tenfold = functools.partial(scenario, scale=10)
    base.__doc__, tenfold.__doc__ = scenario.__doc__, "The same at ten times the size."


def _report(results):
    """Whole chats come first, in whatever order the scenarios ran."""
    others = dict(results.values)
    for work in targets.WHOLE_CHATS:
        if systems := others.pop(work, None):
            yield from Results({work: systems}).tables()
            if "plain route" in systems:
                yield targets.JOINING
    yield from Results(others).tables()
    yield targets.verdicts(results)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="scenarios:\n" + "\n".join(f"  {name:<17}{run.__doc__}" for name, run in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="by default, all of them")
    parser.add_argument("--rounds", type=int, default=3, help="how often each is measured (default: 3)")
    options = parser.parse_args()
    if unknown := [name for name in options.scenarios if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]!r}; choose from {', '.join(SCENARIOS)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < most < OPEN_FILES:
        parser.error(f"10,000 readers need {OPEN_FILES} open files, and `ulimit -Hn` allows {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    folder, results = FOLDER / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}", Results()
    folder.mkdir(parents=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    gc.disable()  # a pause in the readers would count as the server's latency
    for name in options.scenarios or SCENARIOS:
        uvloop.run(SCENARIOS[name](results, options.rounds))
        results.save(folder / "results.json")
        gc.collect()
    report = "\n\n".join(_report(results))
    (folder / "report.md").write_text(report + "\n")
    plot.draw(results, folder / "performance.svg")
    print(f"\n{report}\n\nThe figures and the plot are in {folder}")


if __name__ == "__main__":
    main()
