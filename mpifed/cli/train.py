"""Run federated training, alone or under mpirun. The last line printed is the results folder.

A SPEC is a name, name:key=value,key=value, or your own file.py:name; see `mpifed list`.
"""

from collections.abc import Sequence

from mpifed.cli.flags import Parser
from mpifed.cli.ranks import joined, run_and_print


def main(arguments: Sequence[str]) -> None:
    parser = Parser("train", "[FLAGS]", __doc__)
    parser.add_settings()
    if parser.showed_help(arguments):
        return
    with joined(parser, arguments) as (world, given):
        from mpifed.runtime.run import TrainingRank

        run_and_print(TrainingRank(world, given))
