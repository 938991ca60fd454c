"""Calls the user's callbacks after a step."""

from collections.abc import Callable, Sequence

from jaxrl.errors import ConfigError
from jaxrl.sharding import multihost
from jaxrl.user_code import describe_exception
from jaxrl.workers.update import Metrics

# Gets each step's metrics once they are logged. If it returns True, the run is saved and ends there.
Callback = Callable[[Metrics], bool | None]


def run_callbacks(callbacks: Sequence[Callback], metrics: Metrics) -> bool:
    """Returns whether one of them ends the run. If one raises, all hosts do, so that they can still save together."""
    wants_stop = False
    failure = None
    try:
        answers = [callback(metrics) for callback in callbacks]
        wants_stop = any(answer is True for answer in answers)
    except (Exception, SystemExit) as error:
        if multihost.count() == 1:
            raise
        failure = error
    outcomes = multihost.gather(lambda: (wants_stop, failure and describe_exception(failure)))
    for host, (_, description) in enumerate(outcomes):
        if description:
            shared = ConfigError(f"On host {host}, a callback raised {description}")
            shared.is_on_all_hosts = True
            raise shared from failure
    return any(stops for stops, _ in outcomes)
