"""Python runs a signal's handler in whichever callback TensorRT makes next, such as its logger's.
TensorRT prints what that raises, with a stack, and goes on.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred(pending: list[int] | None = None) -> Iterator[None]:
    """Delays Ctrl-C and SIGTERM until the block ends. Signals that arrive are put in `pending`."""
    pending = [] if pending is None else pending
    numbers = (signal.SIGINT, signal.SIGTERM)
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {
        number: signal.signal(number, lambda arrived, frame: pending.append(arrived))
        for number in numbers
        if is_main and callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        for delayed in dict.fromkeys(pending):
            signal.raise_signal(delayed)
