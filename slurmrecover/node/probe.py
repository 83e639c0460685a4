"""The only process that calls NVML, which can hang for good on a sick GPU.

It prints events as they come, answers each UUID on its input with a reading, and ends with its input.
"""

import ctypes
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec
import pynvml

from slurmrecover.core.readings import Reading
from slurmrecover.node.probe_messages import Answer, Broken, GpuEvent, ProbeMessage, Watching

_KINDS: dict[int, Literal["xid", "corrected-ecc", "uncorrected-ecc"]] = {
    pynvml.nvmlEventTypeXidCriticalError: "xid",
    pynvml.nvmlEventTypeSingleBitEccError: "corrected-ecc",
    pynvml.nvmlEventTypeDoubleBitEccError: "uncorrected-ecc",
}
_NOT_REPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_WAIT_MILLISECONDS = 60_000
_Value = TypeVar("_Value")


def _say(message: ProbeMessage) -> None:
    os.write(1, msgspec.json.encode(message) + b"\n")


def _if_reported(call: Callable[..., _Value], *arguments: object) -> _Value | None:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_REPORTED:
            return None
        raise


def read(handle: Any) -> Reading:
    _, rows, pending, failed = _if_reported(pynvml.nvmlDeviceGetRemappedRows, handle) or (None,) * 4
    retiring = _if_reported(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    counter = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    return Reading(
        remapped_rows=rows,
        remap_pending=None if pending is None else bool(pending),
        remap_failed=None if failed is None else bool(failed),
        retirement_pending=None if retiring is None else bool(retiring),
        uncorrected_errors=_if_reported(pynvml.nvmlDeviceGetTotalEccErrors, handle, *counter),
    )


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _register(events: Any) -> tuple[dict[str, Any], list[str]]:
    handles, watched = {}, []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            handles[uuid] = handle
            # Asking for one unsupported kind would register none.
            if kinds := sum(_KINDS) & pynvml.nvmlDeviceGetSupportedEventTypes(handle):
                pynvml.nvmlDeviceRegisterEvents(handle, kinds, events)
                watched.append(uuid)
        except pynvml.NVMLError:
            continue  # one lost GPU must not blind us to the others
    return handles, watched


def _watch(events: Any, handles: dict[str, Any]) -> None:
    uuids = {_address(handle): uuid for uuid, handle in handles.items()}
    while True:
        try:
            event = pynvml.nvmlEventSetWait_v2(events, _WAIT_MILLISECONDS)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                time.sleep(1)  # a lost GPU fails the wait at once, every time
            continue
        if (uuid := uuids.get(_address(event.device))) and event.eventType in _KINDS:
            _say(GpuEvent(uuid, _KINDS[event.eventType], event.eventData, time.monotonic()))


def _serve(questions: "queue.Queue[str]") -> None:
    try:
        pynvml.nvmlInit()
        events = pynvml.nvmlEventSetCreate()
        handles, watched = _register(events)
    except pynvml.NVMLError as error:
        _say(Broken(str(error)))
        return
    if watched:
        threading.Thread(target=_watch, args=(events, handles), daemon=True).start()
    _say(Watching(watched))
    while uuid := questions.get():
        try:
            _say(Answer(uuid, read(handles[uuid])) if uuid in handles else Answer(uuid, None, "NVML does not list it"))
        except pynvml.NVMLError as error:
            _say(Answer(uuid, None, str(error)))


def main() -> None:
    # This thread never calls NVML, so it can always obey the request to end.
    questions: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_serve, args=(questions,), daemon=True).start()
    for line in sys.stdin:
        questions.put(line.strip())
    os._exit(0)


if __name__ == "__main__":
    main()
