"""The modules against torch's, on a local store."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kvstore

ROWS, WIDTH = 12, 5
IDS = torch.tensor([3, 11, 3, 0, 7, 7, 7, 2])
OFFSETS = torch.tensor([0, 3, 3, 7])
NOTHING = IDS[:0]
JAGGED = torch.nested.nested_tensor_from_jagged(IDS, torch.tensor([0, 3, 8]))


def pair(kv, kind, dtype=torch.float32, **options):
    weight = torch.randn(ROWS, WIDTH, dtype=dtype, generator=torch.Generator().manual_seed(0))
    ours = getattr(kvstore, kind).from_pretrained(weight, freeze=False, kv=kv, **options)
    return ours, getattr(nn, kind).from_pretrained(weight.clone(), freeze=False, **options)


def assert_same(ours, theirs, *inputs):
    """Twice, so that the second gradient is added to the first."""
    for _ in range(2):
        results = [module(*inputs) for module in (ours, theirs)]
        results = [result.values() if result.is_nested else result for result in results]
        torch.testing.assert_close(*results)
        for result in results:
            result.sin().sum().backward()
    torch.testing.assert_close(ours.grad.to_dense().to(theirs.weight), theirs.weight.grad.to_dense())


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_the_arguments_are_torchs(kind):
    for ours, theirs in [
        (getattr(getattr(kvstore, kind), method), getattr(getattr(nn, kind), method))
        for method in ("__init__", "from_pretrained", "forward")
    ]:
        mine, wanted = (
            [(one.name, one.default) for one in inspect.signature(function).parameters.values()]
            for function in (ours, theirs)
        )
        assert mine[: len(wanted)] == wanted


@pytest.mark.parametrize("ids", [IDS, IDS.view(2, 2, 2).mT, IDS.int(), IDS[0], NOTHING, JAGGED], ids=range(6))
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 7}, {"padding_idx": -1}, {"padding_idx": 5}, {"scale_grad_by_freq": True}]
)
def test_embedding(kv, ids, options):
    assert_same(*pair(kv, "Embedding", **options), ids)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ((IDS, OFFSETS), {}),
        ((IDS.int(), OFFSETS.int()), {"padding_idx": 7}),
        ((IDS, OFFSETS), {"padding_idx": 5}),
        ((IDS, torch.tensor([0, 3, 8])), {"include_last_offset": True}),
        ((IDS.view(2, 4),), {"padding_idx": -1}),
        ((NOTHING, torch.tensor([0, 0])), {}),
        ((JAGGED,), {}),
    ],
)
def test_bags(kv, mode, inputs, options):
    assert_same(*pair(kv, "EmbeddingBag", mode=mode, **options), *inputs)


def test_a_bag_scales_by_frequency_and_by_weights_that_learn(kv):
    assert_same(*pair(kv, "EmbeddingBag", scale_grad_by_freq=True), IDS, OFFSETS)
    modules, weights = pair(kv, "EmbeddingBag", mode="sum", sparse=True), torch.rand(8, requires_grad=True)
    assert_same(*modules, IDS, OFFSETS, weights)
    gradients = [torch.autograd.grad(bag(IDS, OFFSETS, weights).sum(), weights) for bag in modules]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(kv, dtype):
    assert_same(*pair(kv, "Embedding", dtype), IDS)
    table = kvstore.Embedding(ROWS, WIDTH, dtype=dtype, kv=kv, std=0)
    optimizer = kvstore.TableOptimizer(table, "sgd", lr=0.5)
    table(IDS).sum().backward()
    optimizer.step()
    torch.testing.assert_close(table.read_rows(7), torch.full([WIDTH], -1.5, dtype=dtype))


def test_converting_a_model_converts_lookups_and_leaves_the_table(kv):
    table = kvstore.Embedding(ROWS, WIDTH, kv=kv)
    result = nn.Sequential(table).double()(IDS)
    result.sum().backward()
    assert (result.dtype, table.grad.dtype) == (torch.float64, torch.float32)
    assert torch.equal(result.float(), table.read_rows(IDS))
    assert kvstore.Embedding(ROWS, WIDTH, device="meta", kv=kv)(IDS).is_meta


def test_seeds_names_and_the_padding_row(kv):
    def build(store):
        torch.manual_seed(0)
        # Two stores for the same keys, as a script's and the default one are.
        return [kvstore.Embedding(4000, WIDTH, -1, kv=store.scope("s"), std=0.5) for _ in range(2)]

    first, second = build(kv)
    with kvstore.create("local") as restarted:
        again = build(restarted)[1]
        assert (first.name, second.name, again.name) == ("table#1", "table#2", "table#2")
        assert torch.equal(again.read_rows(range(4000)), second.read_rows(range(4000)))
    rows = first.read_rows(range(4000))
    assert not torch.equal(rows, second.read_rows(range(4000)))
    assert rows.std() == pytest.approx(0.5, rel=0.03)
    assert rows[-1].tolist() == first(torch.tensor(3999)).tolist() == [0] * WIDTH
    assert torch.equal(first.read_rows([[5, 1], [5, 0]]), rows[torch.tensor([[5, 1], [5, 0]])])
    assert first.read_rows([]).shape == (0, WIDTH)
    seeded = [kvstore.EmbeddingBag(ROWS, WIDTH, kv=kv, seed=3).read_rows(IDS) for _ in range(2)]
    assert torch.equal(*seeded)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_gradient_once(kv, reentrant):
    ours, theirs = pair(kv, "Embedding")
    for module in (ours, theirs):
        scale = torch.ones((), requires_grad=True)
        checkpoint(lambda x, m=module: (m(IDS) * x).sin(), scale, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(ours.grad.to_dense(), theirs.weight.grad)


def test_a_compiled_model_sees_each_step(kv):
    table = kvstore.Embedding(ROWS, WIDTH, kv=kv, std=0)
    optimizer = kvstore.TableOptimizer(table, "sgd", lr=1)
    model = torch.compile(nn.Sequential(table, nn.Flatten(0)), backend="eager")
    for step in range(3):
        result = model(torch.tensor([4]))
        assert result.tolist() == [-step] * WIDTH
        result.sum().backward()
        optimizer.step()


def test_frozen_tables_have_no_gradient_and_a_forgotten_one_says_so(kv, caplog):
    for kind in (kvstore.Embedding, kvstore.EmbeddingBag):
        table = kind.from_pretrained(torch.ones(ROWS, WIDTH), kv=kv)
        assert not table(IDS[None]).requires_grad
    assert not caplog.records
    for _ in range(2):
        table.requires_grad_()(IDS[None]).sum().backward()
    assert ["no TableOptimizer" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda kv, _: kvstore.Embedding(3, 2, max_norm=1, kv=kv), ValueError, "max_norm is not supported"),
        (lambda kv, _: kvstore.EmbeddingBag(3, 2, 1.0, kv=kv), ValueError, "max_norm is not supported"),
        (lambda kv, _: kvstore.EmbeddingBag(3, 2, mode="min", kv=kv), ValueError, "mode must be"),
        (lambda kv, _: kvstore.Embedding(3, 2, 3, kv=kv), ValueError, "padding_idx 3 is out of range"),
        (lambda kv, _: kvstore.Embedding(0, 2, kv=kv), ValueError, "num_embeddings"),
        (lambda kv, _: kvstore.Embedding(3, 2, dtype=torch.int64, kv=kv), ValueError, "floating-point"),
        (lambda kv, _: kvstore.Embedding(3, 2, _weight=torch.ones(2, 3), kv=kv), ValueError, "has shape"),
        (lambda kv, _: kvstore.Embedding.from_pretrained(torch.ones(3), kv=kv), ValueError, "a matrix"),
        (lambda kv, _: kvstore.Embedding(3, 2, name="", kv=kv), ValueError, "non-empty"),
        (lambda _, table: table(torch.tensor([ROWS])), ValueError, f"table#1.*row {ROWS} is out of range"),
        (lambda _, table: table(torch.tensor([-1])), ValueError, "row -1 is out of range"),
        (lambda _, table: table(IDS.float()), ValueError, "not torch.float32"),
        (lambda _, table: table.read_rows([0.5]), ValueError, "must be integers"),
        (lambda _, table: table.weight, AttributeError, "read_rows"),
        (lambda _, table: copy.deepcopy(table), TypeError, "save_checkpoint"),
    ],
)
def test_refusals(kv, call, error, text):
    with pytest.raises(error, match=text):
        call(kv, kvstore.Embedding(ROWS, WIDTH, kv=kv))
