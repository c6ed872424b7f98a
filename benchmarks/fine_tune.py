"""Fine-tune a pretrained transformer under bfloat16 autocast, with packing and without, and compare the bits.

python -m benchmarks.fine_tune

Two workers and two servers have a host each, on encrypted links of 200 Mbit, in a deterministic job. It needs
what `python -m benchmarks` does, and downloads the model.
"""

import argparse
import hashlib
import json
import os
import secrets
import subprocess
import sys
import time

import torch
import transformers

import kvstore
from benchmarks.clipping import BATCH, LEARNING_RATE, MAX_NORM, MODEL, text_windows
from benchmarks.job import PORT, ROOT
from benchmarks.network import Network, read_counters

WORKERS, RATE_MBIT, TIMEOUT_S = 2, 200, 1800


def work(name: str, steps: int) -> None:
    windows, net = text_windows(name), transformers.AutoModelForCausalLM.from_pretrained(name).train()
    with kvstore.create(deterministic=True) as kv:
        model = kvstore.DistributedDataParallel(net, kv)
        optimizer = kvstore.DistributedOptimizer(
            torch.optim.AdamW(net.parameters(), LEARNING_RATE, fused=True), model
        )
        torch.manual_seed(kv.rank)
        began_s = time.perf_counter()
        for _ in range(steps):
            batch = windows[torch.randint(len(windows), (BATCH,))]
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch, labels=batch).loss
            loss.backward()
            model.clip_grad_norm_(MAX_NORM)
            optimizer.step()
        model.synchronize()
        step_s, digest = (time.perf_counter() - began_s) / steps, hashlib.sha256()
        for parameter in net.parameters():
            digest.update(parameter.detach().numpy().data)
    print(json.dumps([digest.hexdigest(), step_s, *(one / steps for one in read_counters(os.getpid()))]))


def run(name: str, steps: int, packs: bool) -> tuple[str, float]:
    """The weights' digest, and the bytes that a worker's host moves in a step."""
    with Network(2 * WORKERS, rate_mbit=RATE_MBIT) as network:
        address = f"{network.hosts[WORKERS].address}:{PORT}"
        env = os.environ | {
            "KV_ADDRESS": address,
            "KV_TOKEN": secrets.token_hex(),
            "KV_PACK": str(int(packs)),
        }
        env |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}  # These hosts reach only one another.
        first = [f"--bind={address}", f"--workers={WORKERS}", f"--servers={WORKERS}"]
        for index, host in enumerate(network.hosts[WORKERS:]):
            serve = [
                sys.executable,
                "-m",
                "kvserver",
                "serve",
                "--quiet",
                *([f"--join={address}"] if index else first),
            ]
            host.popen(serve, env=env, stdout=subprocess.DEVNULL)
        command = [
            sys.executable,
            "-m",
            "benchmarks.fine_tune",
            "--work",
            f"--model={name}",
            f"--steps={steps}",
        ]
        workers = [
            host.popen(command, cwd=ROOT, env=env | {"KV_RANK": str(rank)}, stdout=subprocess.PIPE)
            for rank, host in enumerate(network.hosts[:WORKERS])
        ]
        reports = [json.loads(one.communicate(timeout=TIMEOUT_S)[0]) for one in workers]
    digest, step_s, sent, received = reports[0]
    moved = f"sends {sent / 1e6:.0f} MB and receives {received / 1e6:.0f} MB"
    print(f"KV_PACK={int(packs)}: a step takes {step_s:.1f} s, {moved}")
    return digest, sent + received


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        work(arguments.model, arguments.steps)
        return
    text_windows(arguments.model)
    transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    (plain, plain_bytes), (packed, packed_bytes) = (
        run(arguments.model, arguments.steps, packs) for packs in (False, True)
    )
    if packed != plain:
        sys.exit("FAILED: the weights differ")
    print(f"The weights have the same bits, and packing moves {packed_bytes / plain_bytes:.0%} of the bytes.")


if __name__ == "__main__":
    main()
