"""Measure what each client is worth, alone or under mpirun. The last line printed is the folder.

A method's parameters go in its spec, such as tmc:tol=0.01,orders=200 or multi-round:decay=0.9.
"""

from collections.abc import Sequence

from mpifed.cli.flags import Parser
from mpifed.cli.ranks import joined, run_and_print
from mpifed.studies.valuation.options import ALL


def main(arguments: Sequence[str]) -> None:
    parser = Parser("value", "--method SPEC [--from RUN] [FLAGS]", __doc__)
    parser.add_settings(fields=ALL)
    if parser.showed_help(arguments):
        return
    with joined(parser, arguments) as (world, given):
        from mpifed.studies.valuation.study import ValuationRank

        run_and_print(ValuationRank(world, given))
