"""Saving does not change a run, and a resumed run is the uninterrupted one. A block has three steps."""

import tempfile

import pytest
import torch

import kvstore
from kvstore.distributed import Communicator, data_parallel_distributed_learner
from kvstore.store import lowlevel
from tests.distributed.helpers import METHODS, Network, Weight, all_equal, fresh, through_a_file
from tests.jobs import run_job

STEPS = 10


CASES = pytest.mark.parametrize(
    ("method", "stop", "options"),
    [
        *((method, 4, {}) for method in METHODS),
        *(("diloco", stop, {}) for stop in (0, 3, 5)),
        ("block momentum", 0, {}),
        ("block momentum", 1, {}),
        ("block momentum", 6, {}),
        ("block momentum", 1, {"distributed_after": 8}),
        ("data parallel", 3, {"distributed_after": 8}),
        ("data parallel", 4, {"num_quantization_bits": 1}),
        ("late", 4, {"num_quantization_bits": 2}),
        ("block momentum", 7, {"compression": {"type": "1bit"}}),
        ("diloco", 7, {"compression": {"type": "topk", "k": 32}}),
    ],
)


@CASES
def test_each_worker_resumes_from_its_own_state_dict(kv, method, stop, options):
    expected = Network(fresh(kv), method, **options).train(range(STEPS))
    first = Network(fresh(kv), method, **options)
    first.train(range(stop))
    weights, state = through_a_file((first.model.state_dict(), first.learner.state_dict()))
    assert first.train(range(stop, STEPS)) == expected

    second = Network(fresh(kv), method, seed=1, **options)
    second.step(99)
    second.model.load_state_dict(weights)
    second.learner.load_state_dict(state)
    assert second.train(range(stop, STEPS)) == expected


@CASES
def test_a_checkpoint_holds_the_learner_and_its_model(kv, method, stop, options):
    expected = Network(fresh(kv), method, **options).train(range(STEPS))
    first, second = Network(fresh(kv), method, **options), Network(fresh(kv), method, seed=1, **options)
    first.train(range(stop))
    with tempfile.TemporaryDirectory() as folder:  # Only the main worker's is used.
        first.kv.save_checkpoint(folder)
        second.kv.load_checkpoint(folder)
    assert first.train(range(stop, STEPS)) == expected
    assert second.train(range(stop, STEPS)) == expected


@pytest.mark.parametrize("method", METHODS)
def test_all_resume_from_what_rank_0_has_saved_alone(kv, method):
    first, second = Network(fresh(kv), method), Network(fresh(kv), method, seed=1)
    before = first.train(range(6))
    saved = (first.model.state_dict(), first.learner.state_dict()) if kv.is_main else None
    weights, state = lowlevel.broadcast_state(kv, saved)
    second.model.load_state_dict(weights)
    second.learner.load_state_dict(state)
    assert second.snapshot() == before
    assert all_equal(kv, second.train(range(6, 9)))


def test_a_model_that_is_registered_too_does_not_overwrite_the_workers_own_weights(kv):
    network = Network(fresh(kv), "block momentum")
    network.kv.register_state("model", network.model)
    own = network.train([0])
    assert not all_equal(kv, own)
    with tempfile.TemporaryDirectory() as folder:
        network.kv.save_checkpoint(folder)
        network.step(1)
        network.kv.load_checkpoint(folder)
    assert network.snapshot() == own


def test_the_state_of_another_learner_is_refused(kv):
    network = Network(fresh(kv), "data parallel")
    late = Network(fresh(kv), "late")
    late.step(0)
    for other, message in (
        (Network(fresh(kv), "block momentum"), "that of a BlockMomentumLearner"),
        (Weight(kv, data_parallel_distributed_learner), r"'1.weight' has shape \[40, 4\], but \[\]"),
        (late, "yet to be applied"),
    ):
        with pytest.raises(kvstore.Mismatch, match=message):
            network.learner.load_state_dict(other.learner.state_dict())


def test_a_checkpoint_loads_under_another_number_of_workers_and_servers(tmp_path):
    def save(kv):
        networks = [Network(Communicator(kv), method) for method in METHODS]
        snapshots = [network.train(range(6)) for network in networks]
        kv.save_checkpoint(tmp_path)
        return snapshots, networks[2].learner.state_dict()["distributed"]["servers"]

    def load(kv):
        networks = [Network(Communicator(kv), method, seed=1) for method in METHODS]
        kv.load_checkpoint(tmp_path)
        loaded = (
            [one.snapshot() for one in networks],
            networks[2].learner.state_dict()["distributed"]["servers"],
        )
        assert all(all_equal(kv, network.train(range(6, 8))) for network in networks)
        return loaded

    snapshots, momentum = run_job(save, workers=2, servers=2)[0]
    for loaded in run_job(load, workers=3, servers=1):
        assert loaded[0] == snapshots
        torch.testing.assert_close(loaded[1], momentum, rtol=0, atol=0)
