"""How the engine's processes take signals."""

import signal


def ignore_stop_signals() -> None:
    """A scheduler signals every process of a job. When to stop is the supervisor's decision."""
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, lambda *_: None)  # children would inherit SIG_IGN
