"""Whole models, trained under torch's DDP on Gloo and under kvstore."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.training.conftest import over_both_transports
from tests.training.harness import adamw, agrees_with_ddp, assert_same_on_all_ranks, mlp, sgd


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Tanh()),
        *(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(64 * 2 * 2, 8)),
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 96, num_layers=2, batch_first=True)
        self.head = nn.Linear(96, 8)

    def forward(self, sequences):
        return self.head(self.lstm(sequences)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 8, bias=False)
        self.embedding = nn.Embedding(8, 32)
        self.embedding.weight = self.head.weight
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 1024, batch_first=True), 2)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens))[:, -1])


MODELS = {
    "mlp": (mlp, lambda: torch.randn(4, 8)),
    "cnn": (cnn, lambda: torch.randn(4, 3, 6, 6)),
    "channels-last cnn": (
        lambda: cnn().to(memory_format=torch.channels_last),
        lambda: torch.randn(4, 3, 6, 6),
    ),
    "lstm": (Recurrent, lambda: torch.randn(4, 5, 8)),
    "transformer": (Transformer, lambda: torch.randint(8, (4, 5))),
}
OPTIMIZERS = {"sgd": sgd, "adamw": adamw}
MODES = {
    "lazy": {"hold_back": False},
    "held back": {},
    "plain optimizer": {"lazy": False},
    "first in, first out": {"prioritize": False},
}


@over_both_transports
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("model_name", MODELS)
def test_training_agrees_with_ddp(kv, model_name, optimizer_name, mode):
    build, inputs = MODELS[model_name]

    def script(run):
        net = build()
        model, optimizer = run.wrap(net, OPTIMIZERS[optimizer_name](net.parameters()))
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(cross_entropy(model(inputs()), torch.randint(8, (4,))))
            run.backward(losses[-1])
            optimizer.step()
        with torch.no_grad():
            evaluation = model.eval()(inputs())
        assert_same_on_all_ranks(model.state_dict().values())
        return losses, evaluation, model.state_dict(), optimizer.state_dict()["state"]

    agrees_with_ddp(kv, script, **MODES[mode])


@pytest.mark.slow
def test_distilgpt2_agrees_with_ddp(kv):
    from transformers import AutoModelForCausalLM

    def script(run):
        net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        model, optimizer = run.wrap(net, adamw(net.parameters(), lr=1e-4))
        losses = []
        for _ in range(3):
            tokens = torch.randint(net.config.vocab_size, (2, 16))
            losses.append(model(input_ids=tokens, labels=tokens).loss)
            run.backward(losses[-1])
            optimizer.step()
            net.zero_grad()
        return losses, model.state_dict()

    agrees_with_ddp(kv, script)
