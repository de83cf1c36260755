"""The command line: the only place that prints. Heavy imports wait until a command runs."""

import os
import signal
import socket
import sys
import threading


def main() -> None:
    _exit_at_once_on_interrupt()
    run(sys.argv[1:])


def run(arguments: list[str]) -> None:
    from relutail.checks import InputError
    from relutail.cli.app import app
    from relutail.cli.output import warn

    try:
        app(arguments, prog_name="relutail")
    except InputError as error:
        warn(f"Error: {error}")
        sys.exit(2)


def _exit_at_once_on_interrupt() -> None:
    """Python handles a signal only between calls, and one XLA call can be long, so a thread waits
    for it instead. Leaving abruptly is safe: every file is replaced whole."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.set_wakeup_fd(sender.detach())

    def wait() -> None:
        while receiver.recv(1)[0] != signal.SIGINT:
            pass
        show_cursor = b"\x1b[?25h" if os.isatty(2) else b""
        try:
            os.write(2, show_cursor + b"\nInterrupted. The same command resumes what it saved.\n")
        finally:
            os._exit(130)

    threading.Thread(target=wait, daemon=True).start()
