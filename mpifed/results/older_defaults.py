"""The migration of folders whose index has no `defaults` number: it spells out their defaults.

A stored run then goes on as it began, whatever the defaults are today.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mpifed.core.specs import Spec

DEFAULTS = 2

# By setting and built-in name: the parameters that had another default.
_PARAMETERS: dict[str, dict[str, dict[str, Any]]] = {
    "privacy": {name: {"secure_rng": False} for name in ("dp", "dp-adaptive")},
}


def spelled_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the plain `settings` that must change to mean what they meant.

    >>> spelled_out({"privacy": "dp:noise=2", "rounds": 3})
    {'privacy': 'dp:noise=2,secure_rng=false'}
    """
    changed: dict[str, Any] = {}
    own = [Spec.parse(settings[key]) for key in ("model", "lr_schedule") if settings.get(key)]
    if "as_in_fit" not in settings and not all(spec.is_built_in for spec in own):
        changed["as_in_fit"] = False
    for key, by_name in _PARAMETERS.items():
        if settings.get(key) and (spec := Spec.parse(settings[key])).is_built_in:
            older = by_name.get(spec.name, {})
            if lacking := {k: v for k, v in older.items() if k not in spec.params}:
                changed[key] = str(dataclasses.replace(spec, params=spec.params | lacking))
    return changed


def upgrade(manifest: dict[str, Any]) -> None:
    """Bring a run.json up to date. The command that began the run still matches `requested`."""
    settings = manifest["settings"]
    changed = spelled_out(settings)
    manifest["requested"] = {key: settings.get(key) for key in changed} | manifest["requested"]
    settings |= changed
    if manifest.get("privacy"):
        manifest["privacy"]["simulated"] = not Spec.parse(settings["privacy"]).params["secure_rng"]
    if "algorithm" in settings:
        manifest["personal"] = Spec.parse(settings["algorithm"]).name in ("fedper", "fedbn")
    manifest["defaults"] = DEFAULTS
