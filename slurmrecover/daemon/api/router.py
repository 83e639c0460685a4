"""Answers the requests on the daemon's sockets, and shows users only their own jobs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from slurmrecover.config.schema import Mode
from slurmrecover.core.model.events import PauseSet
from slurmrecover.daemon.api import drills, maintenance
from slurmrecover.daemon.api.anomaly_reports import AnomalyReports
from slurmrecover.daemon.api.evidence import Evidence
from slurmrecover.daemon.api.jobs import JobService
from slurmrecover.daemon.api.launchers import Launchers
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.export.outlets import Outlets
from slurmrecover.daemon.sources.health import Health
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.errors import SlurmError


@dataclass(frozen=True)
class Router:
    executor: Executor
    outlets: Outlets
    jobs: JobService
    launchers: Launchers
    anomalies: AnomalyReports
    evidence: Evidence
    health: Health
    reload: Callable[[], wire.Reloaded]

    async def answer(
        self,
        request: wire.Request,
        owner: int | None,
        send: Callable[[msgspec.Struct], None],
        groups: tuple[int, ...] = (),
        pid: int = 0,
    ) -> msgspec.Struct:
        """`owner` is None for an admin."""
        if owner is not None and isinstance(request, wire.ForAdmins):
            raise SlurmRecoverError("Only root may do that.")
        match request:
            case wire.Prolog():
                await self.jobs.prolog(request, send)
            case wire.Epilog():
                send(wire.Hold(self.jobs.longest_epilog))
                await self.jobs.epilog(request)
            case wire.SetPause(paused):
                self.executor.dispatch(PauseSet(paused))
                if self.executor.state.cluster_paused:  # which may have ended a moment ago
                    with contextlib.suppress(SlurmError):
                        await self.executor.gate.reservations()
                return self.outlets.status()
            case wire.Release():
                await maintenance.release(request, self.executor)
                self.health.monitor.tracker.forget_links()
                return self.outlets.status()
            case wire.Evacuate():
                return await maintenance.evacuate(request, self.executor, self.jobs)
            case wire.SiteFinding():
                return await maintenance.take_finding(request, self.executor)
            case wire.Verify():
                await self.executor.gpu_tests.begin()
            case wire.Reload():
                return self.reload()
            case wire.AskEvidence():
                return await self.evidence.gather(self.executor.state)
            case wire.AskKeeper():
                return await self.jobs.keeper(request, owner, groups)
            case wire.Poll():
                return await self.jobs.poll(request, owner)
            case wire.Report():
                await self.jobs.report(request, owner)
            case wire.FirstStep():
                await self.jobs.first_step(request, owner, pid)
            case wire.Attend(job):
                self.jobs.hear_of_step(await self.jobs.job(job, owner), request)
                return await self.launchers.attend(await self.jobs.job(job, owner), request)
            case wire.ReportAnomaly(job):
                return await self.anomalies.hear(await self.jobs.job(job, owner), request)
            case wire.Suspect(job, suspicion):
                return await self.anomalies.suspect(await self.jobs.job(job, owner), suspicion)
            case wire.Drill():
                await drills.start(request, owner, self.executor)
            case wire.AskStatus():
                return msgspec.structs.replace(self.outlets.status(), is_testing=self.executor.gpu_tests.is_running)
            case wire.AskEvents(after, limit, since, of_job):
                return wire.Events(self.executor.journal.events(after, limit, owner, since, of_job))
            case wire.DrainIfFailing():
                await self.health.drain_if_failing()
            case wire.AskHealth(afresh):
                return await self.health.report(afresh and owner is None, self.executor.gate.mode is Mode.ACT)
            case wire.AskSamples(after, limit):
                return self.executor.journal.samples(after, limit)
            case wire.AskTopology():
                return await self.health.topology()
            case wire.AskHistory(job):
                return self.executor.journal.stories(job, owner)
            case wire.AskFleetHistory(job):
                return await self.outlets.publisher.history(job, owner)
        return wire.Done()
