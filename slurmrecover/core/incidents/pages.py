"""Takes a page of host memory out of use when its corrected errors repeat, before one is not corrected."""

import re
from collections.abc import Iterator

from slurmrecover.core.model.actions import Action, Note, OfflinePages, Outcome, Result
from slurmrecover.core.model.faults import Fault
from slurmrecover.core.model.state import NodeState

# Page 0 is the kernel's way to say that it does not know.
_CORRECTED = re.compile(r"EDAC MC\d+: (?:([0-9]{1,9}) )?CE .*?\bpage[: ]0x0*([1-9a-f][0-9a-f]{0,12})\b")
_MAX_COUNTED = 1024


def on_fault(state: NodeState, fault: Fault) -> Iterator[Action]:
    if fault.kind != "host-memory" or not (found := _CORRECTED.match(fault.line)):
        return
    policy, page = state.policy, int(found[2], 16)
    counts = {each: seen for each, seen in state.page_errors.items() if fault.wall - seen[0] <= policy.page_window}
    since, before = counts.pop(page, (fault.wall, 0))
    errors = before + int(found[1] or 1)
    state.page_errors = dict([*counts.items(), (page, (since, errors))][-_MAX_COUNTED:])
    if page in state.offline_pages or not before < policy.page_errors <= errors:
        return
    if len(state.offline_pages) >= policy.pages:
        text = f"Page {page:#x} of {fault.place(())} has had {errors} corrected errors, but stays in use"
        yield Note(
            "alert.page-budget-spent",
            f"{text}: the limit of {policy.pages} offline pages is reached. Replace the memory.",
        )
    else:
        state.offline_pages += (page,)
        yield OfflinePages((page,))


def apply_again(state: NodeState) -> Iterator[Action]:
    if state.offline_pages:
        yield OfflinePages(state.offline_pages, again=True)


def on_result(state: NodeState, action: OfflinePages, result: Result) -> Iterator[Action]:
    what = f"{len(action.pages)} known bad page(s)" if action.again else f"page {action.pages[0]:#x}"
    if result.outcome is Outcome.DONE:
        why = "again" if action.again else "after repeated corrected errors"
        yield Note("node.page-offline", f"Took {what} of host memory offline {why}, and the kernel confirms it.")
    elif result.outcome is not Outcome.ALREADY:
        if not action.again:
            state.offline_pages = tuple(page for page in state.offline_pages if page not in action.pages)
            # So it is tried again after as many further errors.
            state.page_errors = {page: seen for page, seen in state.page_errors.items() if page not in action.pages}
        if result.outcome is Outcome.WITHHELD:
            yield Note("node.page-withheld", f"Would have taken {what} of host memory offline, but {result.detail}.")
        else:
            yield Note("alert.page-failed", f"Could not take {what} of host memory offline: {result.detail}")
