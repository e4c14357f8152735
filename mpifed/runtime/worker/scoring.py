"""Testing models on a worker, with as many pieces in one call as the lanes allow."""

from collections.abc import Callable, Sequence

import numpy as np

from mpifed.core import heartbeat
from mpifed.core.protocols import ClientScore
from mpifed.core.trainer import Tested, Trainer
from mpifed.runtime.common.evaluation import Evaluation, Piece

ScoreRequest = tuple[int, str, str, np.ndarray]  # a client, its model's name, a split, the weights


class Scorer:
    def __init__(
        self, evaluation: Evaluation, trainer: Trainer, before_call: Callable[[], None]
    ) -> None:
        self._evaluation, self._trainer, self._before_call = evaluation, trainer, before_call

    def test(self, weights: Sequence[np.ndarray], pieces: Sequence[Piece]) -> list[Tested]:
        """The result of each piece under its own weights."""
        evaluation, tested = self._evaluation, []
        for call in evaluation.calls(pieces, self._trainer.lanes):
            self._before_call()
            rows = [evaluation.rows(piece) for piece in pieces[call]]
            predicts = evaluation.needs_predictions(pieces[call.start])
            tested += self._trainer.evaluate(weights[call], rows, predicts)
            heartbeat.beat()
        return tested

    def client_scores(self, requests: Sequence[ScoreRequest]) -> list[ClientScore]:
        evaluation, scores = self._evaluation, []
        pools = [evaluation.pieces_for(split, client) for client, _, split, _ in requests]
        weights = [own[3] for own, pool in zip(requests, pools, strict=True) for _ in pool]
        tested = iter(self.test(weights, [piece for pool in pools for piece in pool]))
        for (client, model, split, _), pool in zip(requests, pools, strict=True):
            values = evaluation.score(list(zip(pool, tested, strict=False))) if pool else {}
            named = "test" if split == "attack" else split  # the goal's rows are test rows
            scores += [ClientScore(client, model, named, *score) for score in values.items()]
        return scores
