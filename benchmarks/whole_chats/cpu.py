"""The CPU time of a process and of all its descendants, including those that have ended."""

import contextlib
import ctypes
import os
import time

import psutil

_LIBC = ctypes.CDLL(None)


def tree_seconds(root):
    """A child's time passes to its parent when it is reaped, so a sum counts only if none came or went."""
    while root.is_running():
        members = _tree(root)
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            seconds = sum(_own_seconds(each) + _reaped_seconds(each) for each in members)
            if _tree(root) == members:
                return seconds
    raise psutil.NoSuchProcess(root.pid)


def _tree(root):
    return {root, *root.children(recursive=True)}


def _own_seconds(process):
    """To the nanosecond, and with the threads that have ended."""
    clock = ctypes.c_int()
    if error := _LIBC.clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    try:
        return time.clock_gettime(clock.value)
    except OSError as error:  # The clock of a process that has just been reaped is an invalid argument.
        raise psutil.NoSuchProcess(process.pid) from error


def _reaped_seconds(process):
    """Linux gives this sum in ticks of 10 ms."""
    times = process.cpu_times()
    return times.children_user + times.children_system
