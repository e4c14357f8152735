"""Run the RealFM mechanism, alone or under mpirun. The last line printed is the results folder.

Each device chooses how much data to use, trains alone and federated, and is offered the better
model in return for more data.
"""

from collections.abc import Sequence

from mpifed.cli.flags import Parser
from mpifed.cli.ranks import joined, run_and_print
from mpifed.studies.incentive.settings import ALL


def main(arguments: Sequence[str]) -> None:
    parser = Parser("incentive", "[FLAGS]", __doc__)
    parser.add_settings(fields=ALL)
    if parser.showed_help(arguments):
        return
    with joined(parser, arguments) as (world, given):
        from mpifed.studies.incentive.study import IncentiveRank

        run_and_print(IncentiveRank(world, given))
