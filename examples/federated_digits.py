"""Train one network across two sites, whose four trainers each hold only some of the ten digits.

python examples/federated_digits.py

It starts every role on this machine: the top aggregator, `kvstore aggregate` for each site, and the trainers.
"""

import argparse
import contextlib
import multiprocessing
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator

import resuming
import torch
from digits_task import Digits, network
from torch.nn.functional import cross_entropy

from kvstore.federated import TopAggregator, Trainer

SITES = {"north": [(0, 1, 2), (3, 4)], "south": [(5, 6), (7, 8, 9)]}
BATCH_SIZE = 64

# The trainers are forked from one process, which has made the slow imports for all of them.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["kvstore.federated", "sklearn.datasets", "torch._dynamo"])


class DigitsTrainer(Trainer):
    def __init__(self, address: str, own_digits: tuple[int, ...]) -> None:
        super().__init__(network(), address)
        digits = Digits.load()
        own = torch.isin(digits.labels, torch.tensor(own_digits))
        self.images, self.labels = digits.images[own], digits.labels[own]
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02)

    def train(self) -> int:
        torch.manual_seed(self.round)
        for batch in torch.randperm(len(self.labels)).split(BATCH_SIZE):
            self.optimizer.zero_grad()
            cross_entropy(self.model(self.images[batch]), self.labels[batch]).backward()
            self.optimizer.step()
        return len(self.labels)


class DigitsTop(TopAggregator):
    digits = Digits.load()

    def evaluate(self, round: int) -> None:
        accuracy = self.digits.accuracy(self.model)
        print(
            f"round {round:2}  {self.sample_count:.0f} samples  held-out accuracy {accuracy:6.1%}", flush=True
        )


def run_trainer(address: str, own_digits: tuple[int, ...]) -> None:
    torch.set_num_threads(1)
    DigitsTrainer(address, own_digits).run()


@contextlib.contextmanager
def site(name: str, upstream: str) -> Iterator[None]:
    """Its processes end by themselves when the top stops."""
    command = [sys.executable, "-m", "kvstore", "aggregate", "--upstream", upstream, "--bind", "127.0.0.1:0"]
    command += ["--trainers", str(len(SITES[name])), "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as middle:
        try:
            address = middle.stdout.readline().removeprefix("listening on ").strip()
            print(f"site {name} at {address}: its trainers hold the digits {SITES[name]}", flush=True)
            trainers = [
                PROCESSES.Process(target=run_trainer, args=(address, own), daemon=True) for own in SITES[name]
            ]
            for trainer in trainers:
                trainer.start()
            yield
            for trainer in trainers:
                trainer.join()
        except BaseException:
            middle.terminate()
            raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30, help="(default: %(default)s)")
    resuming.add_arguments(parser, by_steps=False)  # The top saves after each round.
    arguments = parser.parse_args()
    # On one machine a single secret will do. Every process started from here inherits it.
    os.environ["KV_TOKEN"] = secrets.token_hex()
    torch.manual_seed(0)
    top = DigitsTop(
        network(),
        "127.0.0.1:0",
        sites=len(SITES),
        rounds=arguments.rounds,
        optimizer={"type": "adam", "lr": 0.01},
        checkpoint=arguments.checkpoint,
        stop_time_hours=arguments.stop_time_hours,
        on_sigterm=True,
    )
    with site("north", top.listen()), site("south", top.listen()):
        top.run()


if __name__ == "__main__":
    main()
