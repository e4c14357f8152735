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
    "privacy": {name: {"secure_rng": False, "delta": 1e-5} for name in ("dp", "dp-adaptive")},
}


def spelled_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the plain `settings` that must change to mean what they meant.

    >>> spelled_out({"privacy": "dp:noise=2", "rounds": 3})
    {'privacy': 'dp:noise=2,secure_rng=false,delta=1e-05'}
    """
    changed = {}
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
    is_personal = Spec.parse(settings.get("algorithm", "fedavg")).name in ("fedper", "fedbn")
    if terms := manifest.get("privacy"):
        spec = Spec.parse((settings | changed)["privacy"])
        terms |= {"simulated": not spec.params["secure_rng"], "amplified": terms["rate"] < 1}
        if is_personal and "epsilon" in spec.params:  # it would be calibrated otherwise today
            kept = {k: v for k, v in spec.params.items() if k not in ("epsilon", "horizon")}
            changed["privacy"] = str(Spec(spec.name, kept | {"noise": terms["noise"]}))
    manifest["requested"] = {key: settings.get(key) for key in changed} | manifest["requested"]
    settings |= changed
    manifest["personal"] = is_personal
    manifest["defaults"] = DEFAULTS
