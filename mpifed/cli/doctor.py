"""Check MPI, the results folder, placement and the back end. Run it as you would run training."""

from collections.abc import Sequence

from mpifed.cli.flags import Parser
from mpifed.cli.ranks import joined
from mpifed.core.durations import seconds_of
from mpifed.core.errors import RunError
from mpifed.core.settings import Settings


def main(arguments: Sequence[str]) -> None:
    parser = Parser("doctor", "[FLAGS]", __doc__)
    parser.add_settings(
        "results", "backend", "threads", "op_threads", "gpus", "server_trains", "timeout"
    )
    if parser.showed_help(arguments):
        return
    from mpifed.cli.doctor_checks import examine
    from mpifed.cluster import signals
    from mpifed.cluster.watchdog import Failure, Watchdog

    with joined(parser, arguments) as (world, given):
        settings, failed = Settings(**given), 0
        watchdog = Watchdog(world, seconds_of(settings.timeout))
        signals.kill_in(0)
        try:
            for level, topic, text in examine(world, settings):
                failed += level == "FAIL"
                if world.rank == 0:
                    print(f"{level:<5}{topic:<11}{text}", flush=True)
        except Exception as error:
            watchdog.fail(Failure(f"rank {world.rank} failed: {error!r}"))
        watchdog.close()
    if failed:
        raise RunError(f"{failed} of the checks failed.")
