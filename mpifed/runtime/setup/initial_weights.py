"""The weights that a job starts from, and getting them to every rank."""

from pathlib import Path

import numpy as np

from mpifed.cluster.world import World
from mpifed.core.errors import InputError
from mpifed.core.layout import Layout, Weights
from mpifed.core.settings import Settings
from mpifed.core.trainer import Trainer
from mpifed.results import folder as names
from mpifed.results import weight_files


def own_weights_file(settings: Settings) -> Path | None:
    """The file of --init-weights if mpifed wrote it. Others are left for the engine to read."""
    if settings.init_weights is None:
        return None
    path = Path(settings.init_weights)
    if path.is_dir():
        names.read_manifest(path)
        return path / names.CHECKPOINT
    return path if weight_files.holds_weights(path) else None


def share(
    world: World, first_worker: int, trainer: Trainer | None, stored: Weights | None
) -> Weights:
    """Those that the server read, if it read any; else those of the first worker's new model."""
    built = trainer.weights() if trainer and world.rank == first_worker else None
    layout = next(filter(None, world.all_gather(built.layout if built else None)))
    is_stored = world.from_root(lambda: stored is not None and _fits(stored.layout, layout))
    root, own = (0, stored) if is_stored else (first_worker, built)
    arrays = own.arrays() if own else [np.zeros(t.shape, t.dtype) for t in layout.tensors]
    start = Weights.from_arrays(layout, arrays)
    for array in (start.flat, *start.frozen):
        world.broadcast_array(array, root)
    if not np.isfinite(start.flat).all():
        raise InputError("the initial weights are not all finite numbers.")
    return start


def _fits(stored: Layout, layout: Layout) -> bool:
    theirs, ours = ([tensor.shape for tensor in each.tensors] for each in (stored, layout))
    if len(theirs) != len(ours):
        problem = f"they have {len(theirs)} tensors, and it has {len(ours)}"
    elif wrong := [pair for pair in zip(theirs, ours, strict=True) if pair[0] != pair[1]]:
        problem = "they have a tensor of shape {} where it has {}".format(*wrong[0])
    else:
        return True
    raise InputError(f"the stored weights do not fit the model: {problem}.")
