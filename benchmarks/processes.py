"""Time a whole process, and take its peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def measure_python(*arguments: object) -> Usage:
    """Run this Python on `arguments`. Its standard error is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(err.read())
        unit = 1 if sys.platform == "darwin" else 1024
        return Usage(seconds, usage.ru_maxrss * unit / 1e6, out.read())
