"""What a restart has cost: the time up to the job's first step, and the steps that it does again.

The node that leads a recovery notes the step that the job had reached. The node with the next rank 0 times the start,
and adds that to the leader's entry in the job's history.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.model.actions import Action, Note, RecordFirstStep
from slurmrecover.core.model.events import FirstStepMade
from slurmrecover.core.model.job_history import Interruption, Resumption, read_history
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.core.model.state import Job, NodeState


def on_step_reached(state: NodeState, job: Job, step: int) -> None:
    job.reached = (job.launch, step)
    for each in state.recoveries_of(job.id):
        if each.reached_step is None:
            each.reached_step = step


def on_first_step(job: Job, event: FirstStepMade, now: float) -> Iterator[Action]:
    """Once for each run or launch, whatever the job sends, since it calls the controller."""
    start = event.start
    if job.timed_launch is not None and not (start.in_place and job.timed_launch < job.launch):
        return
    job.timed_launch = job.launch
    made_at = now - start.seconds_ago - start.first_step - start.restore
    began = min(made_at, (job.since if start.in_place else job.prolog_at) or now - start.process_age)
    phases = {"start-up": made_at - began, "restore": start.restore, "first-step": start.first_step}
    resumption = Resumption(start.step, {phase: round(seconds, 3) for phase, seconds in phases.items()})
    attempt, launch = (job.attempt or 0, job.launch - 1) if start.in_place else ((job.attempt or 0) - 1, 0)
    if launch > 0 or (attempt >= 0 and not start.in_place):
        yield RecordFirstStep(job.id, job.uid, attempt, launch, resumption, event.wall - (now - began))


def entries_for(admin_comment: str, action: RecordFirstStep) -> list[Interruption]:
    """Several nodes can have asked for one restart in place."""
    wanted = (action.attempt, action.launch)
    return [each for each in read_history(admin_comment) if (each.attempt, each.launch) == wanted]


def may_write(job: JobRecord, action: RecordFirstStep) -> bool:
    """Not beside a recovery, whose entries count for more and could be overwritten."""
    return job.running and all(
        each.outcome for each in read_history(job.admin_comment) if each.attempt >= action.attempt
    )


def timed(entry: Interruption, action: RecordFirstStep) -> Interruption:
    """A leader sees the start of a requeued job late, or not at all. So the wait for it goes by two nodes' clocks."""
    resumption = action.resumption
    reached = entry.failure.step if entry.reached_step is None and entry.failure else entry.reached_step
    if reached is not None and reached < 2**62:  # a failure's step is a user's word
        resumption = replace(resumption, steps_redone=max(0, reached - resumption.step))
    if not entry.launch:
        before = sum(seconds for phase, seconds in entry.spent.items() if phase != "schedule")
        waited = round(max(0.0, action.began - entry.at - before), 3)
        resumption = replace(resumption, phases={"schedule": waited} | resumption.phases)
    # Its own report of the restore may have been overwritten, or be on its way.
    restored = resumption.step - 1 if entry.resumed_step is None and resumption.step else entry.resumed_step
    return replace(entry, resumption=entry.resumption or resumption, resumed_step=restored)


def on_recorded(action: RecordFirstStep, stories: tuple[Interruption, ...], name: str) -> Iterator[Action]:
    """`name` is the job's id as Slurm shows it, such as 3_0 for an array task."""
    for story in stories:
        redone = "unknown" if story.steps_redone is None else story.steps_redone
        text = f"Job {name or action.job} finished its first step {story.seconds:.2f} s after it was interrupted."
        yield Note("job.resumed", f"{text} Steps redone: {redone}.", job=action.job, uid=action.uid, story=story)
