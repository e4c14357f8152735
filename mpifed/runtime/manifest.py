"""What a results folder says about its job from the start: run.json, the split and the code."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpifed.cluster import slurm
from mpifed.cluster.placement import Place
from mpifed.core.protocols import Head
from mpifed.core.settings import Settings
from mpifed.core.trees import map_tree, to_json
from mpifed.data import new_inputs
from mpifed.data.federation import Federation
from mpifed.data.summary import summary_rows
from mpifed.results import folder as names
from mpifed.results import provenance
from mpifed.results.files import csv_text, write_text
from mpifed.runtime.contest import Contest
from mpifed.runtime.job import Job


def write_inputs(job: Job) -> None:
    provenance.copy_code(job.folder, job.settings)
    rows = summary_rows(job.data)
    header = csv_text([next(rows)])
    write_text(job.folder / names.SPLIT, header + csv_text(rows, whole_numbers_from=2))
    if encoder := job.data.store.description.encoder:
        write_text(job.folder / names.ENCODER, json.dumps(encoder, indent=1) + "\n")


def first_manifest(job: Job, requested: Settings, command: str) -> dict[str, Any]:
    settings = job.settings.to_dict()
    return {
        "status": "running",
        "rounds_done": None,
        "weights_sha256": None,
        "error": None,
        "diverged": 0,
        "best": None,
        "job": slurm.job_id(),
        "command": command,
        "checkpoint_seconds": 0.0,
        "settings": settings,
        "requested": {k: value for k, value in requested.to_dict().items() if value != settings[k]},
        "versions": provenance.versions() | {"mpi": job.world.mpi_version},
        "code": provenance.fingerprint_code(job.settings),
        "data": describe_data(job.data),
        "attack": _describe_attack(job.contest),
        "privacy": job.curator.describe(job.settings.rounds) if job.curator else None,
        "ranks": describe_ranks(job.places),
    }


def describe_ranks(places: Sequence[Place]) -> list[dict[str, Any]]:
    keys = ("rank", "host", "device", "threads")
    return [{key: getattr(place, key) for key in keys} | {"peak_rss_mb": None} for place in places]


def _describe_attack(contest: Contest) -> dict[str, Any] | None:
    if not contest.attack:
        return None
    described, goal = {"attackers": np.flatnonzero(contest.is_attacker).tolist()}, contest.goal
    if goal and goal.measure != "misses" and not goal.stamp:
        described |= {"rows": goal.rows.tolist(), "labels": goal.labels.tolist()}
    return described


def describe_data(data: Federation) -> dict[str, Any]:
    def form(array: np.ndarray) -> list[Any]:
        return [array.dtype.name, *array.shape[1:]]

    described, sample = data.store.description, data.problem.sample
    return {
        "name": data.name,
        "notes": data.notes,
        "fingerprint": data.fingerprint,
        "train_examples": len(data.split.rows),
        "val_examples": len(data.split.val_rows),
        "test_examples": len(data.store.test),
        "task": described.task,
        "class_names": described.class_names,
        "target_scale": described.target_scale,
        "heads": to_json(map_tree(Head.to_list, data.problem.heads)),
        "inputs": new_inputs.describe(data),
        "x": to_json(map_tree(form, sample.x)),
        "y": to_json(map_tree(form, sample.y)),
    }
