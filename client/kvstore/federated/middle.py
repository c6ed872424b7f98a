"""`MiddleAggregator`: runs a round among its own members, and sends their average to the tier above."""

import logging
from collections.abc import Mapping
from typing import Any

from kvserver.limits import HEARTBEAT_TIMEOUT_S, TIMEOUT_S
from kvstore.checks import checked_count, checked_weight
from kvstore.federated.downlink import Downlink
from kvstore.federated.protocol import JOIN_TIMEOUT_S, REJOIN_TIMEOUT_S, JoinOptions, RoundReport
from kvstore.federated.tasklets import Composer, Loop, Tasklet
from kvstore.federated.uplink import Uplink

logger = logging.getLogger("kvstore")


class MiddleAggregator:
    """Averages a site's changes, so that one copy of the model crosses the link upward. It needs no model.

    Args:
        upstream: The address of the top, or of another middle aggregator.
        bind: Where trainers, or lower aggregators, find this one.
        join_timeout: How many seconds to wait for a trainer, before sending a dummy update.
        trainers: How many to wait for before the first round, for up to `join_timeout`.
        round_timeout: Close a round after this many seconds, with those who have reported.
        compression: For the changes that come to this aggregator, as in `set_gradient_compression`.
        token: The secret of the tier below. Default: `KV_TOKEN`.
        upstream_token: The secret of the tier above. Default: `KV_TOKEN`.
        encrypt, data_port, advertise: For the tier below, as in `kvserver serve`.
        rejoin_timeout, timeout, heartbeat_timeout: As for `Trainer`.
    """

    def __init__(
        self,
        upstream: str,
        bind: str,
        join_timeout: float = JOIN_TIMEOUT_S,
        *,
        trainers: int = 1,
        round_timeout: float | None = None,
        compression: Mapping[str, Any] | None = None,
        token: str | None = None,
        upstream_token: str | None = None,
        encrypt: bool | None = None,
        data_port: int = 0,
        advertise: str | None = None,
        rejoin_timeout: float = REJOIN_TIMEOUT_S,
        timeout: float = TIMEOUT_S,
        heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S,
    ) -> None:
        self.join_timeout = checked_weight(join_timeout, "join_timeout")
        self.round = 0
        self.done = False
        self.nobody_came = False
        self._wanted = trainers = checked_count("trainers", trainers, least=1)
        self._empty = False
        """Whether the wait for a trainer timed out, and no trainer has reported since."""
        self._serving = False
        self._report = RoundReport(0)
        self._touched = False
        above = JoinOptions.checked(upstream_token, timeout, heartbeat_timeout)
        self._above = Uplink(upstream, above, rejoin_timeout, local=None)
        self._below = Downlink(
            bind,
            JoinOptions.checked(token, timeout, heartbeat_timeout),
            top=False,
            round_timeout=round_timeout,
            compression=compression,
            encrypt=encrypt,
            data_port=data_port,
            advertise=advertise,
        )

    def compose(self) -> Composer:
        with Composer() as composer:
            steps = self.fetch, self.wait_for_trainers, self.distribute, self.gather, self.upload, self.finish
            fetch, wait_for_trainers, distribute, gather, upload, finish = map(Tasklet, steps)
            wait_for_trainers.set_continue_fn(lambda: self.nobody_came)
            Loop(lambda: self.done)(fetch >> wait_for_trainers >> distribute >> gather >> upload) >> finish
        return composer

    def listen(self) -> str:
        """Open the port if it is not open yet. Return the address, with the real port if 0 was given."""
        return self._below.listen()

    def run(self) -> None:
        """Serve the site until the top stops."""
        with self._below, self._above:
            self.listen()
            self.compose().run()

    def fetch(self) -> None:
        """Wait for the next round above, and its model."""
        round = self._above.fetch()
        self.round, self.done = round or self.round, round is None
        if not self._serving and not self._above.missed_final_model:
            assert self._above.local is not None
            self._below.serve(self._above.local, self._above.version)
            self._serving = True

    def wait_for_trainers(self) -> None:
        """Admit waiting trainers. If none joins in time, send a dummy so that the tier above goes on."""
        self.nobody_came = not self._below.admit(self._wanted, 0 if self._empty else self.join_timeout)
        self._wanted = 1
        if self.nobody_came:
            if not self._empty:
                logger.warning("no trainer came in %g s: sending dummies until one does", self.join_timeout)
            self._empty = True
            self._above.send(RoundReport(0, self.join_timeout), touched=False)

    def distribute(self) -> None:
        """Hand the model to the trainers who are present."""
        self._below.announce(self.round, self._above.version)

    def gather(self) -> None:
        """Wait for their changes, and average them by sample count."""
        report = self._below.collect()
        self._empty &= report is None
        self._report = report or RoundReport(0)
        self._touched = bool(self._report.samples)
        if self._touched:
            self._report = self._report._replace(samples=self._below.average(), wait_s=0.0)
            logger.info("round %d: %.15g samples", self.round, self._report.samples)

    def upload(self) -> None:
        """Send the average up, with the total count."""
        self._above.send(self._report, self._touched)

    def finish(self) -> None:
        """Send the members the last model and stop them. If that model was missed, they see the job end."""
        if not self._above.missed_final_model:
            self._below.finish(self._above.version)
