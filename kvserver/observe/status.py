"""Fetches a job's status from its coordinator, once or until the job ends."""

import signal
import threading
from collections.abc import Callable

from kvserver.errors import KVStoreError, ServerLost, Timeout
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.observe.display import JobStatus
from kvserver.transport.address import Address
from kvserver.transport.auth import CurveKeys
from kvserver.transport.dialer import Dialer
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.reachability import probe_coordinator
from kvserver.wire.control import AskStatus, Control, Status

_WATCH_S = 1.0


def fetch_status(
    address: Address,
    token: str,
    timeout_s: float = HEARTBEAT_TIMEOUT_S,
    show: Callable[[JobStatus], None] | None = None,
) -> JobStatus:
    """With `show`, call that once a second until the job has ended, and return the last status."""
    try:
        coordinator = probe_coordinator(address, timeout_s).coordinator
    except OSError as error:
        raise ServerLost(f"no coordinator answers at {address}: {error.strerror or error}") from None
    outcomes: list[JobStatus | KVStoreError | KeyboardInterrupt] = []
    question, answered = AskStatus(watching=show is not None), False

    def receive(message: Control) -> None:
        nonlocal answered
        if isinstance(message, Status) and not outcomes:
            assert dialer.job_settings is not None
            job, answered = {**message.job, "encrypted": dialer.job_settings.encrypted}, True
            if show is not None:
                show(job)
            if show is None or job["state"] in ("stopping", "over"):
                outcomes.append(job)
            else:
                loop.events.call_later(_WATCH_S, dialer.send, question)

    def check_answered(_: float) -> None:
        nonlocal answered
        if not answered:
            outcomes.append(Timeout(f"the coordinator at {address} did not answer within {timeout_s:g} s"))
        answered = False

    def interrupt(_: signal.Signals) -> None:
        outcomes.append(KeyboardInterrupt())
        loop.wake()

    with EventLoop(lambda: None) as loop:
        if show is not None and threading.current_thread() is threading.main_thread():
            # Handle Ctrl-C in the loop. A KeyboardInterrupt at an arbitrary point could leave a socket or the
            # terminal in a broken state.
            loop.on_signal(signal.SIGINT, interrupt)
        loop.every(timeout_s, check_answered)
        dialer = Dialer(loop, coordinator, CurveKeys.derive(token), timeout_s, receive, outcomes.append)
        dialer.send(question)
        loop.run(until=lambda: bool(outcomes))
    if isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    return outcomes[0]
