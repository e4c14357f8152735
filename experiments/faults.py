"""A fault campaign: kill a random rank at a random moment, then resume on another rank count.

It passes if no job hangs, every round is logged once, and the weights are those of an unbroken run.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

import mpifed

MODEL = """
import keras
from keras import layers

def build(input_shape, num_classes):
    body = [layers.Dense(64), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
    head = layers.Dense(num_classes)
    return keras.Sequential([keras.Input(input_shape), layers.Flatten(), *body, head])
"""
FLAGS = "--clients 200 --clients-per-round 5 --optimizer adam --lr 0.001 --eval-every 5 --threads 1"
MOMENTS = ("in a checkpoint", "in training", "in training", "while starting")
HANG_SECONDS = 180


class Campaign:
    def __init__(self, scratch: Path, mpirun: str) -> None:
        self.scratch, self.mpirun, self.log = scratch, mpirun.split(), scratch / "log"
        (scratch / "model.py").write_text(MODEL)

    def start(self, results: str, ranks: int, rounds: int) -> subprocess.Popen[bytes]:
        command = [*self.mpirun, "-n", str(ranks), sys.executable, "-m", "mpifed.train"]
        command += [*FLAGS.split(), "--model", "model.py:build", "--rounds", str(rounds)]
        command += ["--results", results, "--resume", "auto", "--checkpoint-every", "1"]
        with self.log.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=self.scratch, start_new_session=True, **streams)

    def await_(self, job: subprocess.Popen[bytes], has_come: Callable[[], bool]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not has_come():
            if time.monotonic() > deadline:
                os.killpg(job.pid, signal.SIGKILL)
                sys.exit(f"a job hung:\n{self.log.read_text()[-2000:]}")
            if job.poll() is not None and not has_come():
                sys.exit(f"a job ended by itself:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.001)

    def kill_one(self, ranks: int, moment: str, rng: random.Random) -> bool:
        """Start or resume the job and kill a rank. Tells whether a checkpoint was half written."""
        job = self.start("broken", ranks, rounds=10**6)
        sign = "loading TensorFlow" if moment == "while starting" else "  train loss"
        self.await_(job, lambda: sign in self.log.read_text())
        family = psutil.Process(job.pid).children(recursive=True)
        by_rank = {rank_of(process): process for process in family}
        time.sleep(rng.uniform(0, 3 if moment == "while starting" else 0.5))
        victim = by_rank[rng.randrange(ranks)]
        if moment == "in a checkpoint":
            self.await_(job, self.is_checkpointing)
            victim = by_rank[0]
        victim.kill()
        self.await_(job, lambda: job.poll() is not None and not any(map(is_alive, family)))
        return moment != "while starting" and self.is_checkpointing()

    def is_checkpointing(self) -> bool:
        return any(self.scratch.glob("broken/*/.draft-*-checkpoint.h5"))

    def finish(self, results: str, ranks: int, rounds: int) -> mpifed.Run:
        job = self.start(results, ranks, rounds)
        self.await_(job, lambda: job.poll() == 0)
        [manifest] = self.scratch.glob(f"{results}/*/run.json")
        return mpifed.load_run(manifest.parent)


def rank_of(process: psutil.Process) -> int:
    env = process.environ()
    return int(env.get("OMPI_COMM_WORLD_RANK", env.get("PMI_RANK", -1)))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def compare(broken: mpifed.Run, whole: mpifed.Run) -> None:
    scores = ["round", "train_loss", "test_loss"]
    by_client = ["round", "client", "loss", "update_norm"]
    logs = np.array([broken.rank_log(rank, "fed-comp-time") for rank in broken.ranks])
    checks = {
        "the weights differ": broken.info["weights_sha256"] == whole.info["weights_sha256"],
        "rounds.csv differs": broken.rounds[scores].equals(whole.rounds[scores]),
        "the clients' rows differ": broken.clients[by_client].equals(whole.clients[by_client]),
        "a log has a gap": logs.shape[1] == len(whole.rounds) and np.isfinite(logs[0]).all(),
    }
    if problems := [problem for problem, holds in checks.items() if not holds]:
        sys.exit("; ".join(problems))


def main() -> None:
    own_mpirun = Path(sys.executable).with_name("mpirun")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--most-ranks", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mpirun", default=str(own_mpirun) if own_mpirun.exists() else "mpirun")
    args = parser.parse_args()

    rng, half_written = random.Random(args.seed), 0

    def other_than(ranks: int) -> int:
        return rng.choice([count for count in range(1, args.most_ranks + 1) if count != ranks])

    with tempfile.TemporaryDirectory() as scratch:
        campaign, ranks = Campaign(Path(scratch), args.mpirun), other_than(0)
        for kill in range(args.kills):
            moment = MOMENTS[kill % len(MOMENTS)]
            half_written += campaign.kill_one(ranks, moment, rng)
            print(f"kill {kill + 1}: one of {ranks} ranks, {moment}", flush=True)
            ranks = other_than(ranks)
        rounds = len(mpifed.load_run(next(Path(scratch).glob("broken/*"))).rounds) + 3
        compare(campaign.finish("broken", ranks, rounds), campaign.finish("whole", 1, rounds))
    print(f"{args.kills} kills, {half_written} of them with a checkpoint half written.")
    print(f"No hang, each of {rounds} rounds logged once, and the hash of an unbroken run.")


if __name__ == "__main__":
    main()
