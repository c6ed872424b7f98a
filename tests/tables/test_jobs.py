"""Tables in jobs of real processes."""

import pytest
import torch
from torch import nn

import kvstore
import kvstore.training.optimizer
from tests.jobs import run_job

ROWS, WIDTH, STEPS = 30_000, 8, 6
EVERY_ROW = torch.arange(ROWS)


class Model(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.head = nn.Linear(WIDTH, 1)
        self.users = library.Embedding(ROWS, WIDTH, padding_idx=0)
        self.items = library.EmbeddingBag(ROWS, WIDTH)

    def forward(self, step, rank):
        """Each worker makes its own number of lookups, from none to two."""
        generator, mixed = torch.Generator().manual_seed(100 * step + rank), torch.ones(16, WIDTH)
        for _ in range((step + rank) % 3):
            ids = torch.randint(30, (16, 3), generator=generator) * (ROWS // 30)
            mixed = mixed + self.users(ids[:, 0]) * self.items(ids)
        return self.head(mixed).square().mean()


def train(model, optimizers, steps, ranks):
    for step in steps:
        for optimizer in optimizers:
            optimizer.zero_grad()
        (sum(model(step, rank) for rank in ranks) / len(ranks)).backward()
        for optimizer in optimizers:
            optimizer.step()


def distributed(seed):
    torch.manual_seed(seed)
    model = kvstore.DistributedDataParallel(Model(kvstore))
    dense = kvstore.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model)
    return model, [dense, kvstore.TableOptimizer(model, "adagrad", lr=0.1, eps=1e-4)]


def values(model):
    return [model.users.read_rows(EVERY_ROW), model.items.read_rows(EVERY_ROW), model.head.weight.detach()]


def test_a_wrapped_model_trains_as_one_process_would_and_a_worker_may_evaluate_alone():
    def body(kv):
        model, optimizers = distributed(seed=kv.rank)
        alone = Model(nn)
        tables = [alone.users.weight, alone.items.weight]
        with torch.no_grad():
            alone.head.load_state_dict(model.module.head.state_dict())
            torch._foreach_copy_(tables, values(model.module)[:2])
        plain = [torch.optim.AdamW(alone.head.parameters()), torch.optim.Adagrad(tables, lr=0.1, eps=1e-4)]

        train(model, optimizers, range(STEPS), [kv.rank])
        train(alone, plain, range(STEPS), range(kv.num_workers))
        torch.testing.assert_close(values(model.module), [*tables, alone.head.weight])

        # One peer has pushed its next step, and the other waits: neither may hold up or change a lookup.
        if kv.rank == 1:
            model.module.users(EVERY_ROW).sum().backward()
            optimizers[1].step()
        kv.barrier()
        for mode in (torch.no_grad, torch.inference_mode) if kv.is_main else ():
            with mode():
                torch.testing.assert_close(model.eval()(2, 0), alone(2, 0))
        kv.barrier()
        if kv.rank != 1:
            optimizers[1].step()
        assert (model.module.users.read_rows(EVERY_ROW[1:]) < tables[0][1:]).all()

    run_job(body, workers=3, servers=2)


def test_a_restart_on_other_servers_resumes_bit_for_bit(tmp_path):
    def run(kv, seed, steps, halfway):
        model, optimizers = distributed(seed)
        kv.register_state(
            "scheduler", scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.5)
        )
        for step in steps:
            if step == STEPS // 2:
                halfway(tmp_path)
            train(model, optimizers, [step], [kv.rank])
            scheduler.step()
        return values(model.module)

    whole = run_job(lambda kv: run(kv, 0, range(STEPS), kv.save_checkpoint), deterministic=True)
    rest = range(STEPS // 2, STEPS)
    resumed = run_job(lambda kv: run(kv, 1, rest, kv.load_checkpoint), servers=2, deterministic=True)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_without_rounds_workers_may_take_different_numbers_of_steps():
    def body(kv):
        tables = [kvstore.Embedding(ROWS, WIDTH, padding_idx=1, std=0) for _ in range(2)]
        optimizer = kvstore.TableOptimizer(tables, "sgd", lr=1)
        for _ in range(2 + 3 * kv.rank):
            tables[0](torch.tensor([0, 1])).sum().backward()
            optimizer.step()
        kv.barrier()
        return [table.read_rows(range(3))[:, 0].tolist() for table in tables]

    assert run_job(body, type="dist_async") == [[[-7, 0, 0], [0, 0, 0]]] * 2


def test_workers_that_build_different_tables_are_told():
    def body(kv):
        if kv.is_main:
            kvstore.Embedding(10, 4)
        else:
            with pytest.raises(kvstore.Mismatch, match=r"table#1.*\(10, 4\)"):
                kvstore.Embedding(11, 4)
        kv.barrier()

    run_job(body)
