"""Turns Ctrl-C and SIGTERM into `Stopped`: at once or, while the run's state is half changed, when it is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from jaxrl.errors import Stopped
from jaxrl.sharding import multihost


class StopSignals:
    def __init__(self) -> None:
        self._is_listening = False
        self._is_deferred = False
        self._received = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the two signals. Only the main thread can, and a signal that was being ignored stays so."""
        self._is_listening = True
        self._is_deferred = False
        self._received = 0
        old_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) != signal.SIG_IGN:
                    old_handlers[number] = signal.signal(number, self._receive)
        try:
            yield
        finally:
            self._is_listening = False
            self._received = 0
            for number, handler in old_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Makes a stop wait for the end of the block. After an error it goes on waiting, so that the run is saved."""
        self._is_deferred = True
        yield
        self._is_deferred = False
        self.check()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Lets a stop through in a part of a `deferred` block that changes no state."""
        was_deferred = self._is_deferred
        self._is_deferred = False
        try:
            self.check()
            yield
            self.check()
        finally:
            self._is_deferred = was_deferred

    def check(self) -> None:
        """Raises a stop that is waiting, or that a finaliser swallowed. Several hosts stop only here, all together."""
        if not self._is_listening or self._is_deferred:
            return
        number = max(multihost.gather(lambda: self._received))
        if number:
            raise Stopped(number, is_on_all_hosts=True)

    def _receive(self, number: int, _: object) -> None:
        # A person who presses Ctrl-C again will not wait. A scheduler may send its signal twice, and means no more.
        insists = self._received and number == signal.SIGINT
        self._received = number
        if insists or not (self._is_deferred or multihost.count() > 1):
            self._is_deferred = True
            raise Stopped(number)


SIGNALS = StopSignals()
