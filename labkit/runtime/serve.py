"""The worker process: `python -m labkit.runtime.serve`. It answers requests from `worker.Worker`."""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import sys
import threading
import time
from collections import OrderedDict
from typing import Any

from labkit.codegen.program import Program
from labkit.errors import BuildError, LabkitError
from labkit.runtime.bench import Stock, Trial
from labkit.runtime.checking import Expected
from labkit.runtime.devices import Device, opencl_devices, pick, vulkan_devices
from labkit.runtime.direct import backend_for
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import END_OF_OUTPUT, KEPT_CASES


class Server:
    def __init__(self) -> None:
        self.stocks: OrderedDict[str, Stock] = OrderedDict()
        self.trial: Trial | None = None

    def find(self, name: str) -> Device:
        return pick(name)

    def load(self, key: str, device: Device, values: dict[str, Any], expected: dict[str, Expected]) -> None:
        if device not in (opencl_devices() if device.api == "OpenCL" else vulkan_devices()):
            raise LabkitError(
                f"the worker process cannot see {device}. Check the driver's environment variables."
            )
        while len(self.stocks) >= KEPT_CASES:
            self.stocks.popitem(last=False)
        self.stocks[key] = Stock(backend_for(device), values, expected)

    def build(self, key: str, program: Program) -> None:
        self.trial = None
        self.trial = Trial(self.stocks[key], program)

    def check(self) -> Measurement:
        assert self.trial
        return self.trial.check()

    def time(self, repeats: int | None, cutoff: float | None, cold: bool) -> Measurement:
        assert self.trial
        return self.trial.time(repeats, cutoff, cold)


def _leave_with_parent(parent: int) -> None:
    """A kernel that never ends would otherwise outlive a notebook that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # an interrupt is for the notebook
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a kernel's printf must not land among the replies
    threading.Thread(target=_leave_with_parent, args=(os.getppid(),), daemon=True).start()
    flush_c_streams = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush
    server = Server()
    while True:
        try:
            method, args = pickle.load(requests)
        except EOFError:
            os._exit(0)
        try:
            reply = getattr(server, method)(*args)
        except LabkitError as error:
            reply = Measurement(
                "build error" if isinstance(error, BuildError) else "refused", error=str(error)
            )
        except Exception as error:
            reply = Measurement("launch error", error=f"{type(error).__name__}: {error}")
        flush_c_streams(None)
        os.write(2, END_OF_OUTPUT)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
