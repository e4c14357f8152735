"""Going on with a stored run: taking over its settings, and refusing whatever has changed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpifed.core.config import looks_like_path
from mpifed.core.errors import InputError
from mpifed.core.settings import parse_values
from mpifed.core.specs import Spec
from mpifed.results import checkpoints
from mpifed.results.folder import read_manifest
from mpifed.runtime.setup.resume import command_digest, copy_if_lost, find_run, stored_otherwise
from mpifed.studies.vertical.settings import FIELDS, VerticalSettings, as_plain


def settings_for(given: Mapping[str, Any]) -> VerticalSettings:
    """The settings of a new run, or those of the run that `given` resumes."""
    if not given.get("resume"):
        return VerticalSettings(**given)
    folder = Path(given["resume"])
    manifest = read_manifest(folder)
    if (kind := manifest["kind"]) != "vertical":
        raise InputError(f"{folder} was made by `mpifed {kind}`, so only that can go on with it.")
    stored = parse_values(manifest["settings"], FIELDS)
    for key, value in given.items():
        # A file may have moved: what it gives is compared later.
        is_file = isinstance(value, Spec) and (value.file or looks_like_path(value))
        if FIELDS[key].metadata["free"] or is_file:
            stored[key] = value
        elif was := stored_otherwise(key, value, manifest, FIELDS):
            raise InputError(
                f"{folder} was run with {was}, and a resume cannot change that to "
                f"{as_plain(value)}. Start a new run."
            )
    stored |= {k: copy_if_lost(folder, k, v) for k, v in stored.items() if isinstance(v, Spec)}
    return VerticalSettings(**stored)


def digest(given: Mapping[str, Any]) -> str:
    """The same for commands that give the same coefficients, round by round."""
    return command_digest({k: v for k, v in given.items() if not FIELDS[k].metadata["free"]})


def find_own_run(
    settings: VerticalSettings, command: str, note: Callable[[str], None]
) -> str | None:
    """For --resume auto: this job's run before a requeue, or the newest unfinished one like it."""

    def first_change(manifest: Mapping[str, Any]) -> str | None:
        binding = (key for key, field in FIELDS.items() if not field.metadata["free"])
        changes = (stored_otherwise(k, getattr(settings, k), manifest, FIELDS) for k in binding)
        return next(filter(None, changes), None)

    return find_run(settings.results, settings.name, "vertical", command, first_change, note)


def stored_state(
    settings: VerticalSettings, fingerprint: str
) -> tuple[np.ndarray, int, str | None]:
    """The coefficients, the rounds done, and a note if the newest checkpoint was damaged."""
    folder = Path(settings.resume or "")
    if read_manifest(folder)["data"]["fingerprint"] != fingerprint:
        raise InputError(
            f"the data set {settings.dataset}, or its split among the parties, has changed since "
            "the run began."
        )
    checkpoint, damage = checkpoints.read(folder)
    if settings.rounds < (done := checkpoint.rounds_done):
        raise InputError(f"--rounds is {settings.rounds}, but {folder} has done {done}.")
    return checkpoint.weights.arrays()[0], done, damage
