"""Stops a test before Ray can reach off this machine. As a script, it runs the command line under that guard."""

import contextlib
import re
import shlex
import sys
from pathlib import Path

LOOPBACK = ("127.0.0.1", "::1", "localhost")
# Not the dashboard, which asks cloud metadata services and posts usage reports. Read a newcomer before adding it.
QUIET_PROGRAMS = {"gcs_server", "raylet", "monitor.py", "log_monitor.py", "ray_process_reaper.py"}
guards = []


class WouldSend(BaseException):
    """Not an Exception, so that no library's fallback swallows it."""


def check(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        # Ray finds a free port by binding a socket that it never listens on. On Windows it also tries random ports.
        probes = arguments[1][1] == 0 or sys._getframe(2).f_code.co_name == "_get_unused_port"
        if arguments[1][0] not in LOOPBACK and not (event == "socket.bind" and probes):
            raise WouldSend(f"{event} {arguments[1]}")
    elif event == "socket.getaddrinfo" and arguments[0] not in (*LOOPBACK, None):
        raise WouldSend(f"a look-up of {arguments[0]}")
    elif event == "subprocess.Popen":
        line = arguments[1]  # Windows gives one text
        words = [str(word).strip('"') for word in (shlex.split(line, posix=False) if isinstance(line, str) else line)]
        program = next((word for word in words[:3] if "ray" in Path(word).parts[:-1]), None)
        if program and Path(program).name.removesuffix(".exe") not in QUIET_PROGRAMS:
            raise WouldSend(f"Ray starts {program}")
        hosts = re.findall(r"--(?:node.ip.address|gcs.address|monitor.ip)=([\d.]+)", " ".join(words))
        if program and set(hosts).difference(LOOPBACK):
            raise WouldSend(f"{program} would listen on {hosts}")


sys.addaudithook(lambda event, arguments: check(event, arguments) if guards else None)


@contextlib.contextmanager
def guarded():
    guards.append(True)
    try:
        yield
    finally:
        guards.pop()


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from lab.cli import main

    with guarded():
        sys.exit(main())
