"""`Trainer`: trains the global model on its own data, round after round."""

from torch import nn

from kvserver.errors import Mismatch
from kvserver.limits import HEARTBEAT_TIMEOUT_S, TIMEOUT_S
from kvstore.checks import checked_weight
from kvstore.federated.local_model import LocalModel
from kvstore.federated.protocol import REJOIN_TIMEOUT_S, JoinOptions, RoundReport
from kvstore.federated.tasklets import Composer, Loop, Tasklet
from kvstore.federated.uplink import Uplink


class Trainer:
    """Override `train`, and call `run`.

    Args:
        model: It must have the top aggregator's tensors, and is filled with the global model in place.
        address: The address of a middle aggregator, or of the top aggregator.
        token: That tier's secret. Default: `KV_TOKEN`.
        rejoin_timeout: How many seconds to wait for a lost aggregator to come back.
        timeout: The limit in seconds on every other wait, such as that for the next round.
        heartbeat_timeout: How many seconds a silent peer counts as alive.
    """

    def __init__(
        self,
        model: nn.Module,
        address: str,
        *,
        token: str | None = None,
        rejoin_timeout: float = REJOIN_TIMEOUT_S,
        timeout: float = TIMEOUT_S,
        heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S,
    ) -> None:
        self.model = model
        self.round = 0
        """The top's number for the present round, from 1."""
        self.sample_count = 0.0
        self.done = False
        """Set when training is over. A trainer that sets it leaves."""
        access = JoinOptions.checked(token, timeout, heartbeat_timeout)
        self._local = LocalModel.of(model)
        self._above = Uplink(address, access, rejoin_timeout, self._local)

    def compose(self) -> Composer:
        with Composer() as composer:
            fetch, train, upload = map(Tasklet, (self.fetch, self.train_and_count, self.upload))
            Loop(lambda: self.done)(fetch >> train >> upload)
        return composer

    def run(self) -> None:
        """Take part in rounds until the top stops. `model` is then the last global model."""
        with self._above:
            self.compose().run()

    def fetch(self) -> None:
        """Wait for the next round, and put the global model into `model`."""
        round = self._above.fetch()
        self.round, self.done = round or self.round, round is None

    def train(self) -> float:
        """Train `model` and return the sample count, its weight in the average. 0 sends no update."""
        raise NotImplementedError(f"{type(self).__name__} must override train() and return a sample count")

    def train_and_count(self) -> None:
        """Call `train`, and keep its answer in `sample_count`."""
        self.sample_count = checked_weight(self.train(), "the sample count that train() returns")

    def upload(self) -> None:
        """Send the change in `model`, with `sample_count`."""
        for name, parameter in self.model.named_parameters():
            if parameter is not self._local.parameters.get(name):
                raise Mismatch(f"parameter {name!r} has been replaced or added. Change the model in place.")
        self._above.send(RoundReport(self.sample_count))
