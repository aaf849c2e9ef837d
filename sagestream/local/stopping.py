"""Turns every way of being asked to stop into one exception, so that clean-up runs at whatever step it arrives."""

import signal


def stop_on_signals() -> None:
    """From now on SIGTERM and a closed terminal raise KeyboardInterrupt, as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means what it says.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
