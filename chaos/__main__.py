import asyncio
import random
import signal
import sys

import click

from chaos.deployment import TOPOLOGIES
from chaos.faults import FAULTS
from chaos.report import report, report_steps
from chaos.run import Options, run
from chaos.steps import run as steps

SCENARIOS = ("log", "steps")


@click.command(context_settings={"show_default": True})
@click.option(
    "--scenario",
    type=click.Choice(SCENARIOS),
    multiple=True,
    help="Without it, both, or with --only or --two-nodes just `log`. `steps` runs on the first topology.",
)
@click.option("--turns", type=click.IntRange(100), default=steps.Options.turns, help="Turns with steps.")
@click.option(
    "--topology", type=click.Choice(list(TOPOLOGIES)), multiple=True, help="Without it, each in turn."
)
@click.option("--seed", type=int, help="Decides the faults. Without it, a random one.")
@click.option("--frames", type=click.IntRange(1), default=Options.frames, help="Least frames to acknowledge.")
@click.option("--faults", type=click.IntRange(0), default=Options.faults, help="Faults to inject.")
@click.option("--only", type=click.Choice(list(FAULTS)), multiple=True, help="Inject only these kinds.")
@click.option(
    "--redis-replicas",
    type=click.IntRange(1, 2),
    help="For each primary. Without it, the seed gives Sentinel one and Cluster two, or the other way round.",
)
@click.option(
    "--two-nodes", is_flag=True, help="Faults that may lose acknowledged writes. Readers must be told."
)
@click.option("--archive/--no-archive", default=True, help="With the archive in MinIO, and its faults.")
@click.option("--pages/--no-pages", default=True, help="With the JavaScript clients, which need Node.")
@click.option("--webhooks/--no-webhooks", default=True, help="With a receiver that fails at times.")
def main(scenario, turns, topology, seed, redis_replicas, **given):
    """Break a relay deployment on loopback, and check every reader's history. Exits with 1 on a violation."""
    seed = random.randrange(1_000_000) if seed is None else seed
    scenarios = scenario or (["log"] if given["only"] or given["two_nodes"] else SCENARIOS)
    by_seed = {"sentinel": 1 + seed % 2, "cluster": 2 - seed % 2}
    runs = [
        Options(
            name, seed, redis_replicas=(redis_replicas or by_seed[name]) if name in by_seed else 0, **given
        )
        for name in topology or TOPOLOGIES
    ]
    try:
        for options in runs:
            options.plan()
    except ValueError as error:
        raise click.UsageError(f"--only: {error}") from None
    # Like Ctrl-C, so that the children are stopped.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    failed = []
    for options in runs if "log" in scenarios else ():
        _announce("log", options)
        result = asyncio.run(run(options, click.echo))
        click.echo(report(result) + "\n")
        failed += [options.topology] if result.has_failed else []
    if "steps" in scenarios:
        options = steps.Options(runs[0].topology, seed, turns, runs[0].redis_replicas, live=given["pages"])
        _announce("steps", options)
        result = asyncio.run(steps.run(options, click.echo))
        click.echo(report_steps(result) + "\n")
        failed += ["turns with steps"] if result.has_failed else []
    click.echo(f"FAILED on {', '.join(failed)}." if failed else "The promise held.")
    sys.exit(bool(failed))


def _announce(scenario, options):
    replicas = f" --redis-replicas {options.redis_replicas}" if options.redis_replicas else ""
    click.echo(f"== --scenario {scenario} --topology {options.topology}{replicas} --seed {options.seed}")


main(prog_name="python -m chaos")
