"""The parent of one process of a job. It sees to it that nothing outlives the launcher.

Run as ``python -I -S subreaper.py CONTROL REPORTS COMMAND...``, on the standard library alone. It adopts
every orphan below it, so a descendant that starts a session of its own is still found. On the socket
CONTROL it takes signal numbers, and says ``stopped``, ``continued`` and ``exited CODE``. When the
command ends, or the launcher closes CONTROL or dies, it ends all that is left.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ORPHAN_GRACE_SECONDS = 1.0


def main(control: int, reports: int, command: list[str]) -> None:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(control, False)
    subreaper = os.getpid()
    child = os.fork()
    if child == 0:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != subreaper:
            os._exit(1)
        # A shell starts background commands with SIGINT ignored, and Python would keep that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(command[0], command)
    os.close(reports)
    try:
        _watch(control, child)
    finally:
        _end_descendants()


def _watch(control: int, child: int) -> None:
    launcher = os.getppid()
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    # Schedulers signal every process of a job. What happens then is for the launcher to say.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    poller = select.poll()
    for descriptor in (woken, control):
        poller.register(descriptor, select.POLLIN)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid == child:
            if os.WIFSTOPPED(status):
                _say(control, "stopped")
            elif os.WIFCONTINUED(status):
                _say(control, "continued")
            else:
                _say(control, f"exited {os.waitstatus_to_exitcode(status)}")
                return
        if pid:
            continue
        ready = dict(poller.poll(1000))
        if woken in ready:
            os.read(woken, 4096)
        if control in ready:
            order = b""
            with contextlib.suppress(ConnectionError):
                order = os.read(control, 1)
            os.kill(child, order[0] if order else signal.SIGKILL)
            if not order:
                poller.unregister(control)
        # A fork of the launcher may hold the socket open after the launcher's death.
        if os.getppid() != launcher:
            os.kill(child, signal.SIGKILL)


def _say(control: int, message: str) -> None:
    with contextlib.suppress(ConnectionError):
        os.write(control, message.encode())


def _end_descendants() -> None:
    """End every orphan, by SIGTERM first: multiprocessing's tracker, for one, then frees shared memory."""
    deadline = time.monotonic() + _ORPHAN_GRACE_SECONDS
    asked: set[int] = set()
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in _children():
                with contextlib.suppress(PermissionError):
                    if time.monotonic() > deadline:
                        os.kill(pid, signal.SIGKILL)
                    elif pid not in asked:
                        os.kill(pid, signal.SIGTERM)
                        asked.add(pid)
            time.sleep(0.02)


def _children() -> list[int]:
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{entry}/stat", "rb") as stat:
            _state, parent, *_ = stat.read().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found.append(int(entry))
    return found


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
