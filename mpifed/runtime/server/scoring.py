"""A round's evaluation, on the server: which models are scored, and on which rows."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mpifed.core.protocols import ClientScore
from mpifed.core.scores import PERSONAL
from mpifed.results import folder as names
from mpifed.runtime.collectives import Collectives
from mpifed.runtime.common.evaluation import spread_over_clients
from mpifed.runtime.common.messages import Evaluate
from mpifed.runtime.records.writer import Outcome
from mpifed.runtime.server.round import ServerRound


def score_global_models(collectives: Collectives, server: ServerRound, outcome: Outcome) -> None:
    """The new global model, and each edge's before the merge."""
    for edge, own in outcome.edges.items():
        mean, scores = server.edges[edge], collectives.test(own)
        outcome.tables[names.EDGES].append(
            {"edge": edge, "clients": mean.clients, "examples": mean.examples}
            | {f"test_{metric}": value for metric, value in scores.items()}
        )
    collectives.announce(Evaluate(), {"global": outcome.weights.flat})
    columns, by_client = server.job.evaluation.summarise(collectives.evaluate(Evaluate()))
    outcome.row |= columns
    outcome.scores += by_client


def score_clients(server: ServerRound, outcome: Outcome) -> None:
    """The models that clients keep, and the spread of their scores on their held-out rows."""
    job = server.job
    if wanted := [score for pipeline in job.pipelines for score in pipeline.client_scores]:
        outcome.scores += _every_client(server, outcome, wanted)
    used = "personal" if job.method.is_personal else "global"
    outcome.row |= spread_over_clients(
        [score for score in outcome.scores if (score.model, score.split) == (used, "val")]
    )


def score_personal_models(server: ServerRound, outcome: Outcome) -> None:
    """Each client's own model on the test set, and the means over the clients."""
    splits = ["test", "attack"] if server.job.adversary.goal else ["test"]
    scores = _every_client(server, outcome, [("personal", split) for split in splits])
    values = defaultdict(list)
    for score in scores:
        values[score.metric].append(score.value)
    outcome.scores += scores
    for metric, own in values.items():
        known = [value for value in own if not math.isnan(value)]
        outcome.row[PERSONAL + metric] = float(np.mean(known)) if known else math.nan


def _every_client(
    server: ServerRound, outcome: Outcome, wanted: Sequence[tuple[str, str]]
) -> list[ClientScore]:
    clients = np.flatnonzero(server.sizes)
    return server.dispatcher.client_scores(clients, wanted, outcome.weights.flat)
