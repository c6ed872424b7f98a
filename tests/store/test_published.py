"""Publishing and fetching whole models."""

import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn

import kvstore
from kvstore.state.published import versions as copies
from tests.jobs import FORK, PATIENCE_S, Job, run_job, successes
from tests.ops.test_sparse import moved_bytes

SIZE = 1_000_000


def weights(version, share=0.01):
    """Each version changes that share of the one before."""
    bits = np.zeros(SIZE, np.int16)
    for step in range(1, version + 1):
        bits[np.random.default_rng(step).integers(SIZE, size=int(SIZE * share))] = step * 1001 % 30011 - 15000
    return {"w": torch.from_numpy(bits).view(torch.bfloat16), "version": version}


def assert_is(fetched, version, share=0.01):
    number, state = fetched
    assert (number, state["version"]) == (version, version)
    assert torch.equal(state["w"].view(torch.int16), weights(version, share)["w"].view(torch.int16))


def in_a_job(body, servers=2):
    """Run `body(worker, connect)`."""
    return run_job(lambda kv: body(kv, lambda: kvstore.connect(kv.address)), workers=1, servers=servers)


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))


def test_anything_in_a_state_dict_comes_back_bit_for_bit(local):
    special = torch.tensor([float("nan"), -0.0, 0.0])
    state = {
        "special": special,
        "tied": special,
        "odd": np.arange(3, dtype=np.int8),
        "none": torch.ones(0, 2),
    }
    state |= {"strided": torch.arange(6).view(2, 3).T, "nested": {"step": 9, "name": "é"}}
    for version in (1, 2):
        assert local.publish("model", state) == version
        number, found = local.fetch("model")
        assert (number, repr(found)) == (version, repr(state))
        assert found["special"].view(torch.int32).tolist() == special.view(torch.int32).tolist()
        assert found["tied"].data_ptr() == found["special"].data_ptr()
        found["special"].fill_(5)
        special.neg_()


def test_a_module_or_a_dict_is_filled_in_place(local):
    source, module, mapping = kvstore.DistributedDataParallel(net(0), local), net(1), {}
    for state in (source, source.state_dict()):
        nn.init.normal_(source.module[0].weight)
        local.publish("model", state)
        assert local.fetch("model", module)[1]["0.weight"].data_ptr() == module[0].weight.data_ptr()
        before = mapping.get("0.weight")
        assert local.fetch("model", mapping)[1] is mapping
        assert before is None or before is mapping["0.weight"]
        for filled in (module.state_dict(), mapping):
            torch.testing.assert_close(filled, source.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("last", "words"),
    [(nn.Linear(5, 2), r"has shape \(1, 5\), and in into \(2, 5\)"), (nn.ReLU(), "only the published")],
)
def test_a_module_that_does_not_fit_is_left_alone(local, last, words):
    local.publish("model", net(0))
    (module := net(1))[2] = last
    with pytest.raises(kvstore.Mismatch, match=words):
        local.fetch("model", module)
    assert torch.equal(module[0].weight, net(1)[0].weight)


def with_wrapped_parts(model, kv):
    model[1] = torch.compile(model[1], backend="eager")
    model[2] = torch.compile(kvstore.DistributedDataParallel(model[2], kv), backend="eager")
    return model


def test_wrappers_inside_a_model_are_no_part_of_its_names(local):
    expected = net(0).state_dict()
    local.publish("model", with_wrapped_parts(net(0), local))
    fetched = local.fetch("model")[1]
    torch.testing.assert_close(fetched, expected, rtol=0, atol=0)
    assert fetched._metadata == expected._metadata
    for into in (net(1), with_wrapped_parts(net(1), local)):
        torch.testing.assert_close(local.fetch("model", into)[1], expected, rtol=0, atol=0)

    source, compiled = net(0), net(1)
    source[0], compiled[1] = (torch.compile(one, backend="eager") for one in (source[0], compiled[1]))
    local.publish("model", source.state_dict())
    local.fetch("model", compiled.state_dict())
    torch.testing.assert_close(list(compiled.state_dict().values()), list(expected.values()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_a_scripted_module_is_published_and_filled(local):
    source, into = (torch.jit.script(net(seed)) for seed in (0, 1))
    local.publish("model", source)
    torch.testing.assert_close(local.fetch("model", into)[1], net(0).state_dict(), rtol=0, atol=0)


def holder(**buffers):
    module = nn.Module()
    for name, buffer in buffers.items():
        module.register_buffer(name, buffer)
    return module


@pytest.mark.parametrize("container", [dict, holder])
@pytest.mark.parametrize(
    ("published", "own", "words"),
    [
        (torch.ones(2), torch.empty(2, device="meta"), "on the meta device"),
        (torch.full([2], 0.5), torch.zeros(2, dtype=torch.uint8), "uint8, which cannot hold"),
        (torch.full([2], 1j), torch.zeros(2), "float32, which cannot hold"),
        (torch.tensor([1, 256]), torch.zeros(2, dtype=torch.uint8), "uint8, which cannot hold"),
        (torch.tensor([1, 2]), torch.zeros(2, dtype=torch.bool), "bool, which cannot hold"),
        (torch.ones(2), torch.zeros(1).expand(2), "expanded"),
        (torch.ones(2).to_sparse(), torch.zeros(2), "cannot take a tensor of torch.sparse_coo"),
    ],
)
def test_a_tensor_that_cannot_take_its_values_is_refused_before_any_is_filled(
    local, container, published, own, words
):
    local.publish("model", {"first": torch.ones(2), "last": published})
    with pytest.raises(kvstore.Mismatch, match=f"'last' in into .*{words}.*Nothing was changed"):
        local.fetch("model", container(first=(first := torch.zeros(2)), last=own))
    assert not first.any()


def test_a_read_only_array_is_refused(local):
    local.publish("model", {"w": torch.ones(2)})
    with pytest.raises(kvstore.Mismatch, match="read-only"):
        local.fetch("model", {"w": np.frombuffer(bytes(8), np.float32)})


@pytest.mark.parametrize("container", [dict, holder])
def test_every_tensor_that_can_take_its_values_is_filled(local, container):
    with torch.inference_mode():
        cached = torch.zeros(2, 2)
    grid = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    own = {
        "rounded": torch.zeros(2, 2).bfloat16(),
        "narrower": torch.zeros(2, 2, dtype=torch.uint8),
        "from_an_array": torch.zeros(2, 2),
        "strided": torch.zeros(4, 2)[::2].T,
        "cached": cached,
    }
    local.publish(
        "model", dict.fromkeys(own, grid) | {"narrower": grid.long(), "from_an_array": grid.numpy()}
    )
    local.fetch("model", container(**own))
    assert [one.tolist() for one in own.values()] == [grid.tolist()] * len(own)


def test_a_lazy_module_takes_its_shape_from_the_published_one(local):
    local.publish("model", source := nn.Linear(3, 2))
    local.fetch("model", lazy := nn.LazyLinear(2))
    assert torch.equal(lazy.weight, source.weight)


def test_mistakes_are_named_and_the_store_goes_on(local):
    local.init("tensor", torch.ones(1))
    local.publish("model", {})
    for call, error, words in [
        (lambda: local.fetch("absent"), kvstore.UnknownKey, "pass newer_than=0"),
        (lambda: local.fetch("model", newer_than=1, timeout=0.01), kvstore.Timeout, "no version .* after 1"),
        (lambda: local.fetch("model", into=[]), kvstore.Mismatch, "a module or a dict"),
        (lambda: local.fetch("tensor"), kvstore.Mismatch, "is a tensor"),
        (lambda: local.publish("tensor", {}, async_op=True).wait(), kvstore.Mismatch, "is a tensor"),
        (lambda: local.publish("model", torch.ones(1)), kvstore.Mismatch, "expected a state_dict"),
        (lambda: local.publish("model", {"f": len}), kvstore.Mismatch, r"\['f'\]"),
        (
            lambda: local.publish("model", nn.Sequential(kvstore.Embedding(9, 2, kv=local))),
            kvstore.Mismatch,
            "is a table",
        ),
        (lambda: local.pull("model"), kvstore.Mismatch, "Read it with fetch"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert local.fetch("model") == (1, {})
    local.delete("model")
    assert local.keys() == ["tensor"]


def test_only_changes_travel_and_a_reader_that_is_new_or_far_behind_gets_the_whole():
    def body(kv, connect):
        def share_moved(store, call):
            before = moved_bytes(store)
            return call(), (moved_bytes(store) - before) / (2 * SIZE)

        with connect() as near, connect() as far:
            for version in range(1, 41):
                low, high = (1, 1.01) if version == 1 else (0.01, 0.02)
                assert (
                    low < share_moved(kv, lambda version=version: kv.publish("m", weights(version)))[1] < high
                )
                for reader in [near, far][: 1 + (version in (1, 40))]:
                    fetched, share = share_moved(reader, lambda reader=reader: reader.fetch("m"))
                    assert_is(fetched, version)
                    assert (1 < share < 1.03) if reader is far else (low < share < high)
            assert share_moved(near, lambda: near.fetch("m"))[1] == 0
            # A reader that publishes sends changes too. The first publisher is then behind.
            assert share_moved(near, lambda: near.publish("m", weights(41)))[1] < 0.02
            assert kv.publish("m", weights(42)) == 42
            assert_is(far.fetch("m"), 42)

    in_a_job(body)


@pytest.mark.parametrize("share", [0.01, 3])
def test_new_readers_never_get_a_mix_while_versions_keep_coming(share):
    def body(kv, connect):
        states = [weights(version, share) for version in range(6)]
        done = threading.Event()

        def publish():
            while not done.is_set():
                for state in states:
                    kv.publish("m", state, async_op=True)

        (publisher := threading.Thread(target=publish)).start()
        try:
            for _ in range(8):
                with connect() as reader:
                    number = 0
                    for _ in range(3):
                        number, state = reader.fetch("m", newer_than=number)
                        expected = states[(number - 1) % len(states)]
                        assert state["version"] == expected["version"]
                        assert torch.equal(state["w"].view(torch.int16), expected["w"].view(torch.int16))
        finally:
            done.set()
            publisher.join()

    in_a_job(body)


def test_versions_that_come_during_a_first_fetch_are_patched_in(monkeypatch):
    def body(kv, connect):
        def transfer_late(engine, operations, **options):
            if operations and operations[0].target is not None:
                for version in range(3, 70):
                    kv.publish("m", weights(version))
            transfer(engine, operations, **options)

        transfer = copies._transfer
        monkeypatch.setattr(copies, "_transfer", transfer_late)
        for version in (1, 2):
            kv.publish("m", weights(version))
        with connect() as reader:
            assert_is(reader.fetch("m"), 69)

    in_a_job(body)


@pytest.mark.parametrize("share", [0.01, 3])
def test_a_publisher_that_dies_before_its_commit_leaves_no_trace(share):
    published = FORK.Event()

    def die():
        with kvstore.connect() as kv:
            for version in (1, 2):
                kv.publish("m", weights(version))
            transfer = copies._transfer
            copies._transfer = lambda *args, **options: (
                transfer(*args, **options),
                os.kill(os.getpid(), signal.SIGKILL),
            )
            kv.publish("m", weights(9, share))

    def read(kv):
        assert published.wait(PATIENCE_S)
        assert_is(kv.fetch("m"), 2)
        assert kv.publish("m", weights(3)) == 3
        with kvstore.connect() as new:
            assert_is(new.fetch("m"), 3)

    with Job(1, servers=2) as job:
        (worker,) = job.start(read)
        assert job.spawn(die, 0).outcome() is None
        published.set()
        successes([worker.outcome()])


def test_what_the_servers_keep_is_bounded(local):
    segments = local._engine._shard.segments
    for version in range(1, 80):
        local.publish("m", weights(version, 0.001))
    (segment,) = segments.values()
    assert len(segment.contents.patches) <= 66
    for version in range(1, 4):
        local.publish("m", {"w": torch.rand(SIZE + version)})
        assert len(segments) == 1
    local.delete("m")
    assert not segments


def test_a_worker_may_wait_for_another_ones_version_and_closing_finishes_a_publish():
    def body(kv):
        if kv.rank:
            assert_is(kv.fetch("m", newer_than=1), 2)
            return
        state = weights(1)
        first = kv.publish("m", state, async_op=True)
        state["w"].zero_()
        assert first.wait() == 1
        kv.publish("m", weights(2), async_op=True)

    run_job(body)
