"""Ctrl-C and SIGTERM. A stop comes at once or, if the run's state is half changed, at the end of the step."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from jaxrl.errors import Stopped
from jaxrl.sharding import multihost


class StopSignals:
    def __init__(self) -> None:
        self._is_held = False
        self._received = 0
        self._is_listening = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can have handlers, and a signal that was being ignored stays so."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._is_held = False
        self._received = 0
        self._is_listening = True
        before = {it: signal.signal(it, self._receive) for it in numbers if signal.getsignal(it) != signal.SIG_IGN}
        try:
            yield
        finally:
            self._received = 0
            self._is_listening = False
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        self._is_held = False
        self.check()

    def check(self) -> None:
        """Several hosts stop only here, all together. One makes up for a stop that a finaliser swallowed."""
        if self._is_listening and not self._is_held and (number := max(multihost.gather(lambda: self._received))):
            raise Stopped(number, is_on_all_hosts=True)

    def _receive(self, number: int, _: object) -> None:
        # A person who presses Ctrl-C again will not wait. A scheduler may send its signal twice, and means no more.
        insists = self._received and number == signal.SIGINT
        self._received = number
        if insists or not (self._is_held or multihost.count() > 1):
            self._is_held = True
            raise Stopped(number)


SIGNALS = StopSignals()
