"""A monotonic clock that stops while this process is suspended, as when the machine sleeps.

Workers' timeouts use it, so that they count only the time in which the scheduler was running.
"""

import time

_MAX_TICK_SECONDS = 2.0


class _Clock:
    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        previous, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - previous, _MAX_TICK_SECONDS)
        return self._seconds


get_awake_seconds = _Clock()
