"""Show every name that a spec can pick, with its parameters and their defaults."""

import inspect
from collections.abc import Sequence
from typing import Any

from mpifed.cli.flags import Parser
from mpifed.core.catalog import Catalog
from mpifed.core.errors import InputError, suggest
from mpifed.core.settings import flag
from mpifed.core.specs import format_value


def main(arguments: Sequence[str]) -> None:
    parser = Parser("list", "[SETTING]", __doc__)
    parser.add_argument("setting", nargs="?", help="only this one, such as model; or combinations")
    chosen = parser.parse(arguments).setting
    if chosen == "combinations":
        from mpifed.cli.combinations import table_lines

        print("\n".join(table_lines()))
        return
    from mpifed.runtime.setup.components import CATALOGS
    from mpifed.studies.valuation.methods import METHODS

    catalogs = CATALOGS | {"method": METHODS}
    keys = [chosen.replace("-", "_")] if chosen else catalogs
    for key in keys:
        if key not in catalogs:
            raise InputError(
                f"there is no list of {chosen!r}. {suggest(key, [*catalogs, 'combinations'])}"
            )
        print(flag(key) + " (of mpifed value)" * (key == "method"))
        for name, entry in catalogs[key].entries.items():
            summary = (inspect.getdoc(entry) or "").partition("\n")[0]
            print(f"  {_with_defaults(catalogs[key], name):<32}  {summary}")


def _with_defaults(catalog: Catalog[Any], name: str) -> str:
    params = [
        f"{key}={'...' if p.default in (p.empty, None) else format_value(p.default)}"
        for key, p in catalog.parameters(name).items()
        if p.kind is not p.VAR_KEYWORD
    ]
    return f"{name}:{','.join(params)}" if params else name
