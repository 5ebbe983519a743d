"""Handling of stop signals: Ctrl-C, SIGTERM, and the warnings that cluster schedulers send."""

import signal
import threading
from typing import Any, Self

from archlab.errors import ExecutionError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class SignalHandler:
    """The first signal raises ExecutionError, or is only recorded if `deferred` is set.

    Later signals are ignored.
    """

    def __init__(self, deferred: bool = False) -> None:
        self.received, self.deferred = 0, deferred

    def __enter__(self) -> Self:
        is_main_thread = threading.current_thread() is threading.main_thread()
        # Signals that were ignored, as under nohup, stay ignored.
        handled_signals = [
            n for n in STOP_SIGNALS if is_main_thread and signal.getsignal(n) != signal.SIG_IGN
        ]
        self.previous_handlers = {
            number: signal.signal(number, self.handle_signal) for number in handled_signals
        }
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)

    def handle_signal(self, signal_number: int, _: Any) -> None:
        if not self.received:
            self.received = signal_number
            if not self.deferred:
                self.raise_if_received()

    def raise_if_received(self) -> None:
        """Raise if a signal is pending, and stop deferring future signals."""
        self.deferred = False
        if self.received:
            raise build_interrupt_error(self.received)


def build_interrupt_error(
    signal_number: int, hint: str = "The same command continues."
) -> ExecutionError:
    return ExecutionError(
        f"Stopped by {signal.Signals(signal_number).name}. {hint}",
        "interrupted",
        128 + signal_number,
    )
