"""`kv.scope(name, ranks=...)`: a store of some of the workers."""

import pytest
import torch

import kvstore
from tests.jobs import Job, run_job, successes


def parity(kv, **options):
    return kv.scope("half", ranks=range(kv.rank % 2, kv.num_workers, 2), **options)


def test_each_half_of_a_job_has_a_store_of_its_own():
    def body(kv):
        half, own = parity(kv), torch.full((50_000,), float(kv.rank))
        half.init("w", own)
        seen = [half.rank, half.num_workers, half.is_main, half.pull("w")[0].item()]
        half.push("w", own)
        half.barrier()
        seen += [half.pull("w")[0].item(), half.broadcast("b", own, own.clone())[0].item()]
        seen += [half.all_reduce(own.clone(), "mean")[0].item(), half.broadcast_object(kv.rank)]
        seen += [half.all_gather_object(kv.rank), half.scope("last", ranks=[1]).rank]
        half.delete("w")
        return [*seen, half.keys(), kv.all_reduce(torch.ones(1)).item()]

    assert run_job(body, workers=4, servers=2) == [
        [0, 2, True, 0, 2, 0, 1, 0, [0, 2], -1, ["b"], 4],
        [0, 2, True, 1, 4, 1, 2, 1, [1, 3], -1, ["b"], 4],
        [1, 2, False, 0, 2, 0, 1, 0, [0, 2], 0, ["b"], 4],
        [1, 2, False, 1, 4, 1, 2, 1, [1, 3], 0, ["b"], 4],
    ]


@pytest.mark.parametrize("saver", ["the job", "each half"])
def test_a_checkpoint_restores_keys_optimizers_residuals_and_states(tmp_path, saver):
    def train(kv, saves):
        half, model = parity(kv), torch.nn.Linear(1, 1, bias=False)
        store, path = (kv, tmp_path) if saver == "the job" else (half, tmp_path / str(kv.rank % 2))
        half.register_state("model", model, per_rank=False)
        half.set_gradient_compression({"type": "1bit"})
        gradient = torch.randn(9000, generator=torch.Generator().manual_seed(kv.rank))
        if saves:
            half.init("w", torch.zeros(9000))
            half.set_optimizer("sgd", lr=1 + kv.rank % 2, momentum=0.5)
            model.weight.data.fill_(kv.rank % 2)
            half.push("w", gradient)
            store.save_checkpoint(path)
        else:
            store.load_checkpoint(path)
        half.push("w", gradient)
        return half.pull("w").tolist(), model.weight.item()

    saved = run_job(lambda kv: train(kv, True), workers=4)

    assert saved[0] == saved[2] != saved[1] == saved[3]
    assert run_job(lambda kv: train(kv, False), workers=4, servers=2) == saved
    if saver == "the job":

        def load(kv):
            with pytest.raises(kvstore.Mismatch, match=r"half \(ranks .*not all of those ranks are loading"):
                kv.load_checkpoint(tmp_path)

        run_job(load)


def test_dist_async_bounds_staleness_among_the_ranks_alone():
    def body(kv):
        if kv.rank:
            pair = kv.scope("pair", ranks=[1, 2])
            pair.init("w", torch.zeros(3))
            pair.set_optimizer("sgd", lr=1)
            for _ in range(3):
                pair.pushpull("w", torch.ones(3))
            pair.barrier()
            assert pair.pull("w").tolist() == [-6] * 3
        kv.barrier()

    run_job(body, workers=3, type="dist_async", max_staleness=1)


def test_bad_ranks_and_calls_from_outside_are_refused():
    def body(kv):
        for ranks, text in [([], "at least one"), ([0, 0], "twice"), ([2], "from 0 to 1"), (1, "a list")]:
            with pytest.raises(kvstore.Mismatch, match=text):
                kv.scope("s", ranks=ranks)
        with pytest.raises(kvstore.Mismatch, match="Pass the ranks as"):
            kv.scope("s (ranks 0)")
        kv.scope("s", ranks=torch.tensor([kv.rank])).init("w", torch.ones(1))
        kv.barrier()
        other = kv.scope("s", ranks=[1 - kv.rank])
        for call in (other.barrier, lambda: other.pull("w"), lambda: other.init("v", torch.ones(1))):
            with pytest.raises(kvstore.Mismatch, match="is not among its ranks"):
                call()
        return kv.all_reduce(torch.ones(1)).item()

    assert run_job(body) == [2, 2]


def test_an_elastic_job_refuses_ranks():
    def body(kv):
        with pytest.raises(
            kvstore.Mismatch, match="an elastic job cannot be used with a scope of some ranks"
        ):
            kv.scope("s", ranks=[0])

    with Job(workers_min=1) as job:
        successes([worker.outcome() for worker in job.start(body)])
