"""Hashed tables, collections, prefetching, the tables' own optimizers and exports, on a local store."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kvstore

IDS = torch.tensor([-(2**63), -1, 0, 7, 2**40, 2**63 - 1])


def step(table, optimizer, ids):
    table(torch.as_tensor(ids)).sin().sum().backward()
    optimizer.step()


def held(table, path):
    table.export(path / "held.safetensors")
    return sorted(load_file(path / "held.safetensors")["ids"].tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sgd", {"momentum": 0.9, "dampening": 0.5}),
        ("adam", {"amsgrad": True}),
        ("adagrad", {"initial_accumulator_value": 0.1}),
        ("rmsprop", {"centered": True}),
        ("rowwise_adagrad", {"initial_accumulator_value": 0.1}),
        ("ftrl", {"l1": 0.1}),
    ],
)
def test_it_trains_as_a_table_with_a_row_for_each_id(kv, name, settings, dtype):
    hashed = kvstore.Embedding(None, 5, kv=kv, dtype=dtype)
    plain = kvstore.Embedding.from_pretrained(hashed.read_rows(IDS), freeze=False, kv=kv)
    optimizers = [kvstore.TableOptimizer(table, name, lr=0.1, **settings) for table in (hashed, plain)]
    for places in map(torch.tensor, ([3, 0, 3], [5, 1, 3], [1, 2, 4, 0])):
        step(hashed, optimizers[0], IDS[places])
        step(plain, optimizers[1], places)
        assert torch.equal(hashed.read_rows(IDS), plain.read_rows(range(6)))


def test_rowwise_adagrad_and_ftrl_follow_their_rules(kv):
    gradients = torch.randn(4, 3, 6, generator=torch.Generator().manual_seed(0))
    kv.init("rows", rowwise := torch.ones(3, 6), sparse=True)
    kv.scope("ftrl").init("w", ftrl := torch.ones(3, 6))
    kv.set_optimizer("rowwise_adagrad", lr=0.5, eps=0.01, weight_decay=0.1)
    kv.scope("ftrl").set_optimizer("ftrl", lr=0.5, beta=0.3, l1=1.0, l2=0.2)
    sums, n, z = torch.zeros(3, 1), torch.zeros(3, 6), torch.zeros(3, 6)
    for gradient in gradients:
        sums += (decayed := gradient + 0.1 * rowwise).square().mean(1, keepdim=True)
        rowwise = rowwise - 0.5 * decayed / (sums.sqrt() + 0.01)
        torch.testing.assert_close(kv.pushpull("rows", gradient.clone()), rowwise)
        z += gradient - ((n + gradient**2).sqrt() - n.sqrt()) / 0.5 * ftrl
        n += gradient**2
        ftrl = torch.where(z.abs() <= 1, 0, -(z - z.sign()) / ((0.3 + n.sqrt()) / 0.5 + 0.2))
        torch.testing.assert_close(kv.scope("ftrl").pushpull("w", gradient.clone()), ftrl)
    assert 0 < ftrl.count_nonzero() < 18
    torch.testing.assert_close(kv.get_optimizer_state("rows")["row_sum"], sums.expand(3, 6))
    kv.init("dense", torch.ones(3, 6))
    with pytest.raises(kvstore.Mismatch, match="rowwise_adagrad needs a table"):
        kv.push("dense", gradients[0])


def test_only_training_makes_rows(kv):
    table = kvstore.EmbeddingBag(None, 3, kv=kv, seed=5, padding_idx=-1)
    optimizer, first = kvstore.TableOptimizer(table, "sgd", lr=0), table.read_rows(IDS)
    with torch.no_grad():
        assert torch.equal(table(IDS[:, None]), first)
    optimizer.step()
    assert table.num_rows() == 0
    step(table, optimizer, IDS[None, :4])
    assert table.num_rows() == 3
    assert torch.equal(table.read_rows(IDS), first)
    assert torch.equal(kvstore.Embedding(None, 3, kv=kv, seed=5).read_rows(IDS[2:]), first[2:])
    assert not first[1].any()


def test_a_rare_id_reads_as_zeros_until_it_has_been_used_often_enough(kv, tmp_path):
    table = kvstore.Embedding(None, 3, kv=kv, min_count=3)
    optimizer = kvstore.TableOptimizer(table, "sgd")
    table(torch.tensor([1, 2, 2])).sum().backward()
    step(table, optimizer, [2, 3])
    with torch.no_grad():
        assert table(torch.tensor([1, 2, 3] * 3)).any(1).tolist() == [False, True, False] * 3
    step(table, optimizer, [1, 3])
    assert held(table, tmp_path) == [2]
    step(table, optimizer, [1])
    assert held(table, tmp_path) == [1, 2]


@pytest.mark.parametrize("limit", [{"max_rows": 2}, {"expire_after_steps": 2}])
def test_a_dropped_row_comes_back_new_and_without_its_state(kv, tmp_path, limit):
    table = kvstore.Embedding(None, 3, kv=kv, **limit)
    optimizer, first = kvstore.TableOptimizer(table, "adagrad", lr=0.1), table.read_rows(1)
    step(table, optimizer, [1])
    once = table.read_rows(1)
    for ids in ([1], [2], [3]):
        step(table, optimizer, ids)
    assert held(table, tmp_path) == [2, 3]
    assert torch.equal(table.read_rows(1), first)
    step(table, optimizer, [1])
    assert torch.equal(table.read_rows(1), once)


def test_the_store_takes_rows_or_a_sparse_tensor_of_any_height(kv):
    kv.init_table("t", (None, 2, 2), std=0)
    kv.push("t", kvstore.Rows(IDS[[1, 5, 1]], torch.ones(3, 2, 2)))
    kv.push("t", torch.sparse_coo_tensor([[2**40]], torch.full((1, 2, 2), 5.0), check_invariants=True))
    found = kv.row_sparse_pull("t", row_ids=IDS.flip(0))
    assert (found.ids.tolist(), found.rows[:, 0, 0].tolist()) == (IDS.tolist(), [0, 2, 0, 0, 5, 1])
    assert kv.read_rows("t", [[-1], [2**40]]).shape == (2, 1, 2, 2)
    assert (kv.num_rows("t"), kv.info("t").shape) == (3, (None, 2, 2))
    for refused, message in [
        (lambda: kv.pull("t"), "hashed table"),
        (lambda: kv.pull("t", torch.zeros(1024)), "hashed table"),
        (lambda: kv.push("t", torch.zeros(3, 2, 2)), "hashed table"),
        (lambda: kv.pushpull("t", None, torch.zeros(3, 2, 2)), "hashed table"),
        (lambda: kv.get_optimizer_state("t"), "hashed table"),
        (lambda: kv.push("t", kvstore.Rows(IDS, torch.ones(5, 2, 2))), r"shape \(6, 2, 2\)"),
        (lambda: kv.read_rows("t", [1.5]), "must be integers"),
        (lambda: kv.read_rows("t", [2**70]), "must be integers"),
        (lambda: kv.init_table("t", (None, 3)), r"shape \(None, 2, 2\)"),
        (lambda: kv.init_table("u", (None, 3), "int64"), "real floats"),
        (lambda: kv.init_table("u", (None, 3), min_count=256), "at most 255"),
        (lambda: kv.init_table("u", (None, 3), max_rows=0), "max_rows must be"),
        (lambda: kv.init_table("u", (9, 3), max_rows=5), "need a hashed table"),
    ]:
        with pytest.raises(kvstore.Mismatch, match=message):
            refused()


@pytest.mark.parametrize("height", [None, 10])
def test_exports_hold_all_rows_or_those_that_have_changed(kv, tmp_path, height):
    table = kvstore.Embedding(height, 3, kv=kv, dtype=torch.bfloat16, **({} if height else {"max_rows": 3}))
    optimizer, paths = (
        kvstore.TableOptimizer(table, "sgd", lr=1),
        [tmp_path / f"{one}.safetensors" for one in "abcd"],
    )
    step(table, optimizer, [1, 2, 3])
    number = table.export(paths[0])
    step(table, optimizer, [3, 4])
    table.export(paths[1], since=number)
    step(table, optimizer, [4])
    table.export(str(paths[2]), since=paths[1])
    table.export(paths[3], since=number)
    files = list(map(load_file, paths))
    assert [sorted(file["ids"].tolist()) for file in files] == [
        list(range(10)) if height else [1, 2, 3],
        [3, 4],
        [4],
        [3, 4],
    ]
    assert [file["dropped"].tolist() for file in files] == ([[]] * 4 if height else [[], [1], [], [1]])
    assert torch.equal(files[3]["rows"], table.read_rows(files[3]["ids"]))

    kv.save_checkpoint(tmp_path / "run")
    kv.load_checkpoint(tmp_path / "run")
    (tmp_path / "other").write_text("something else")
    for path, since, message in [
        (paths[0], number, "has been loaded or has moved since"),
        (paths[0], tmp_path / "other", "not the export of a table"),
        (paths[0], tmp_path / "absent", "cannot read the earlier export"),
        (tmp_path / "absent" / "file", None, "cannot write"),
        ("memory://file", None, "local file"),
    ]:
        with pytest.raises(kvstore.KVStoreError, match=message):
            table.export(path, since)
    assert torch.equal(load_file(paths[0])["rows"], files[0]["rows"])
    assert len(list(tmp_path.iterdir())) == 6


def test_a_collection_is_its_tables(kv):
    def bags():
        shared = kvstore.EmbeddingBag(None, 2, kv=kv, seed=1, mode="sum")
        frozen = kvstore.EmbeddingBag(None, 1, kv=kv, seed=3).requires_grad_(False)
        return {"a": shared, "b": kvstore.EmbeddingBag(9, 4, kv=kv, seed=2), "c": shared, "frozen": frozen}

    together, apart = kvstore.EmbeddingBagCollection(bags()), nn.ModuleDict(bags())
    optimizers = [kvstore.TableOptimizer(model, "adam") for model in (together, apart)]
    features = {
        "c": (IDS, torch.tensor([0, 4]), torch.arange(6.0)),
        "b": (IDS[None, 2:4],),
        "a": (IDS[None],),
        "frozen": (IDS[None],),
    }
    for used in ("abc", "a", "cb"):
        results = (
            together({**features, "a": IDS[None]}),
            {name: apart[name](*features[name]) for name in features},
        )
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert not results[0]["frozen"].requires_grad
        for result, optimizer in zip(results, optimizers, strict=True):
            sum(result[name].sin().sum() for name in used).backward()
            optimizer.step()
    with pytest.raises(kvstore.Mismatch, match="no table for the feature 'd'"):
        together({"d": IDS})
    with pytest.raises(kvstore.Mismatch, match=r"must be a kvstore\.EmbeddingBag"):
        kvstore.EmbeddingBagCollection({"a": nn.EmbeddingBag(2, 2)})


def test_a_prefetch_follows_a_changed_batch_and_a_loaded_checkpoint(kv, tmp_path):
    table = kvstore.Embedding(None, 3, kv=kv)
    optimizer, ids, first = kvstore.TableOptimizer(table, "sgd", lr=1), IDS.clone(), table.read_rows(IDS)
    kv.save_checkpoint(tmp_path)
    table.prefetch(ids)
    assert torch.equal(table(ids.copy_(IDS.flip(0))), first.flip(0))
    step(table, optimizer, IDS[:2])
    kv.load_checkpoint(tmp_path)
    assert torch.equal(table(IDS), first)
