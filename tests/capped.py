"""Calling a function in a process whose memory and processor time are capped. Linux only."""

import multiprocessing
import os
import re
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# Guards against a blow-up, far above what any case needs. Threads and allocators reserve much that they never touch.
_ADDRESS_SPACE, _SECONDS = 8 << 30, 60

_context = multiprocessing.get_context("forkserver")


def capped(megabytes, function, *arguments, **options):
    """The function's result or exception. It fails if its peak memory grew by more than `megabytes`."""
    # Not on import: a process has one fork server, and this list would replace that of the fault tests.
    _context.set_forkserver_preload(["mircaps_fetch.adding", "mircaps_assess.evaluation", "pandas", "pytest"])
    with ProcessPoolExecutor(1, _context) as pool:
        return pool.submit(_run, os.getcwd(), megabytes, function, arguments, options).result()


def _run(directory, megabytes, function, arguments, options):
    os.chdir(directory)
    before = _status("VmRSS")
    resource.setrlimit(resource.RLIMIT_AS, (_status("VmSize") + _ADDRESS_SPACE,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS,) * 2)
    try:
        return function(*arguments, **options)
    finally:
        grown = (_status("VmHWM") - before) / 1e6
        assert grown < megabytes, f"it took {grown:,.0f} MB"


def _status(name):
    return int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
