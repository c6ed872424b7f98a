"""A learner trains a policy and publishes it. Actors join, play with its newest version, die and return.

python examples/actors.py

It starts a persistent server, a learner and three actors, and replaces each actor after 60 batches. The
task is a bandit: given a context, pick the arm that pays. Actors publish their experience as the learner does
its weights. On a cluster, start each role yourself with `--role`, and KV_ADDRESS and KV_TOKEN.
"""

import argparse
import contextlib
import os
import secrets
import subprocess
import sys
import time

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import kvstore

FEATURES, ARMS, BATCH = 8, 4, 256
ACTORS, BATCHES_A_LIFE = 3, 60
PAYOFF = torch.randn(FEATURES, ARMS, generator=torch.Generator().manual_seed(0))


def new_policy() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, ARMS))


def reward(contexts: Tensor, arms: Tensor) -> Tensor:
    return (arms == (contexts @ PAYOFF).argmax(1)).float()


def act(name: str) -> None:
    policy, version = new_policy().requires_grad_(False), 0
    with kvstore.connect() as kv:
        while True:
            version, _ = kv.fetch("policy", into=policy, newer_than=version)
            contexts = torch.randn(BATCH, FEATURES)
            choice = Categorical(logits=policy(contexts))
            arms = choice.sample()
            played = {"contexts": contexts, "arms": arms, "log_probs": choice.log_prob(arms)}
            kv.scope("experience").publish(
                name, played | {"rewards": reward(contexts, arms), "pid": os.getpid()}
            )


def learn(steps: int) -> None:
    policy = new_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    seen: dict[int | str, int] = {}
    lives = set()
    with kvstore.create(num_workers=1) as kv:
        experience, step = kv.scope("experience"), 0
        while step < steps:
            kv.publish("policy", policy)
            time.sleep(0.05)  # Stands in for the time that a real step takes.
            for name in experience.keys():  # noqa: SIM118  A store is no dict.
                version, batch = experience.fetch(name)
                if seen.get(name) == version:
                    continue
                seen[name], step = version, step + 1
                lives.add(batch["pid"])
                # The actor's policy may be a few versions old, which the ratio corrects for.
                log_probs = Categorical(logits=policy(batch["contexts"])).log_prob(batch["arms"])
                ratio = (log_probs - batch["log_probs"]).exp().clamp(max=2)
                optimizer.zero_grad()
                (-ratio * (batch["rewards"] - batch["rewards"].mean())).mean().backward()
                optimizer.step()
                if step % 50 == 0:
                    print(
                        f"step {step:4}  reward {batch['rewards'].mean():.2f}  actors so far {len(lives)}",
                        flush=True,
                    )


def run_everything(steps: int) -> int:
    env = {**os.environ, "KV_TOKEN": secrets.token_hex(), "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:

        def start(*arguments: str, stdout: int | None = None) -> subprocess.Popen[str]:
            process = subprocess.Popen([sys.executable, *arguments], env=env, stdout=stdout, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        server = start(
            "-m", "kvserver", "serve", "--persistent", "--bind=127.0.0.1:0", stdout=subprocess.PIPE
        )
        env["KV_ADDRESS"] = server.stdout.readline().split()[-1]
        learner = start(__file__, "--role=learner", f"--steps={steps}")
        actors = [start(__file__, "--role=actor", f"--name={number}") for number in range(ACTORS)]
        with kvstore.connect(env["KV_ADDRESS"], env["KV_TOKEN"]) as kv:
            experience, born_at = kv.scope("experience"), [0] * ACTORS
            while learner.poll() is None:
                time.sleep(0.2)
                for name in experience.keys():  # noqa: SIM118
                    version, number = experience.fetch(name)[0], int(name)
                    if version >= born_at[number] + BATCHES_A_LIFE:
                        actors[number].kill()
                        actors[number] = start(__file__, "--role=actor", f"--name={name}")
                        born_at[number] = version
        return learner.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--role", choices=["learner", "actor"], help="default: start them all, and a server")
    parser.add_argument("--name", default="0", help="an actor's name")
    parser.add_argument("--steps", type=int, default=400, help="the learner's steps (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.role == "actor":
        act(arguments.name)
    elif arguments.role == "learner":
        learn(arguments.steps)
    else:
        sys.exit(run_everything(arguments.steps))


if __name__ == "__main__":
    main()
