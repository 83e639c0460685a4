"""The checks of Slurm's settings, as its controller has them."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slurmrecover.admin import hooks
from slurmrecover.admin.doctor.findings import Finding, from_error
from slurmrecover.config.schema import Config
from slurmrecover.core.model.faults import Gpu
from slurmrecover.core.model.slurm import Demands, is_ours
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm import gres
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError, SlurmUnavailableError
from slurmrecover.slurm.hostlist import expand

_SECONDS_FOR_A_LOST_SRUN = 70  # slurmstepd goes on calling one for 63 s
_NO_LIMIT = 65534
_CREDENTIAL_SKEW, _MUNGE_SKEW = 1, 60


@dataclass(frozen=True)
class Site:
    """The controller's settings, as `scontrol show config` has them."""

    values: dict[str, list[str]]

    def text(self, key: str) -> str:
        return ",".join(self.values.get(key, []))

    def number(self, key: str, default: int) -> int:
        return int(found[0]) if (found := re.match(r"[0-9]+", self.text(key))) else default

    def is_on(self, key: str) -> bool:
        return self.text(key).lower() in ("1", "yes", "true")

    def options(self, key: str) -> dict[str, str]:
        return dict(each.partition("=")[::2] for each in self.text(key).lower().split(","))


def hook_chain(site: Site, config: Config) -> Iterator[Finding]:
    for kind in ("Prolog", "Epilog"):
        check, values = kind.lower(), site.values.get(kind, [])
        chain = hooks.scripts(values)
        ours = [script for script in chain if hooks.calls_us(script)]
        if broken := [script for script in chain if "*" not in script.name and not os.access(script, os.X_OK)]:
            fix = "slurmrecover install" if hooks.leads_to_us(broken[0]) else "Make it an executable file."
            yield Finding(check, "problem", f"{broken[0]} cannot be run, so every job would drain the node.", fix)
        elif not ours:
            is_emptied = any(map(hooks.leads_to_us, chain))
            fix = "slurmrecover install" if is_emptied else hooks.how_to_add(kind, values)
            yield Finding(
                check,
                "problem",
                "Slurm does not run the slurmrecover hook.",
                fix[0].upper() + fix[1:] if not is_emptied else fix,
            )
        elif kind == "Epilog" and (killer := hooks.killer_before_us(chain)):
            text = (
                f"{killer} kills the job's processes before the slurmrecover hook runs, including the keeper with its "
                "snapshots."
            )
            yield Finding(check, "problem", text, f"Run the slurmrecover hook first: {hooks.how_to_add(kind, values)}")
        elif kind == "Epilog" and chain[0] != ours[0]:
            text = f"{chain[0]} runs before the slurmrecover hook, which Slurm skips if that script fails."
            yield Finding(check, "advice", text, f"Run the slurmrecover hook first: {hooks.how_to_add(kind, values)}")
        else:
            yield Finding(check, "ok", f"{ours[0]} runs the slurmrecover hook.")
    key = "EpilogTimeout" if site.number("EpilogTimeout", _NO_LIMIT) < _NO_LIMIT else "PrologEpilogTimeout"
    if 0 < (limit := site.number(key, _NO_LIMIT)) < min(config.jobs.flush_timeout, _NO_LIMIT):
        text = f"{key} is {limit} s, so a long flush would be killed and drain the node."
        yield Finding(
            "epilog", "advice", text, f"Raise it above {config.jobs.flush_timeout:g} s, or lower jobs.flush_timeout."
        )


def prolog_flags(site: Site) -> Iterator[Finding]:
    flags = site.options("PrologFlags")
    if "runinjob" in flags:
        text = (
            "With RunInJob the hook runs inside the job, whose end or memory limit can interrupt the flush of "
            "snapshots."
        )
        yield Finding("PrologFlags", "advice", text, "Test with slurmrecover drill, or remove RunInJob.")
    elif flags.keys().isdisjoint({"alloc", "contain", "x11"}):
        text = "Without Alloc, the daemon learns of a job only at its first job step on this node."
        yield Finding("PrologFlags", "advice", text, "Add to slurm.conf:  PrologFlags=Alloc")
    else:
        yield Finding("PrologFlags", "ok", "The prolog runs as soon as a job has the node.")


def consent(site: Site, config: Config) -> Iterator[Finding]:
    is_default = site.is_on("JobRequeue")
    if config.jobs.consent == "recover":
        also = "" if is_default else ", and with JobRequeue=0 they need --requeue too"
        yield Finding("consent", "ok", f"Only jobs with --recover or --comment=recover are restarted{also}.")
    elif is_default:
        text = "With JobRequeue=1, every batch job without --no-requeue is restarted, as at a node failure."
        yield Finding("consent", "advice", text, "If users must opt in, set jobs.consent to recover.")
    else:
        yield Finding("consent", "ok", "With JobRequeue=0, only jobs with --requeue are restarted.")


def output(site: Site) -> Iterator[Finding]:
    values = site.values.get("TaskProlog", [])
    if site.is_on("JobFileAppend"):
        yield Finding("output", "ok", "A restarted job appends to its output.")
    elif any(map(hooks.calls_us, hooks.scripts(values))):
        yield Finding("output", "ok", "A restarted job's output is kept, and its srun appends.")
    else:
        text, fix = "A restarted job empties the files of srun --output.", hooks.how_to_add("TaskProlog", values)
        yield Finding("output", "problem", text, fix[0].upper() + fix[1:])


def dead_ranks(site: Site) -> Iterator[Finding]:
    if not site.is_on("KillOnBadExit"):
        text = (
            "Without KillOnBadExit, a job that loses a rank to a link failure hangs until NCCL's timeout, which "
            "delays its recovery."
        )
        yield Finding("KillOnBadExit", "advice", text, "Add to slurm.conf:  KillOnBadExit=1")


def power_saving(site: Site, node: str) -> Iterator[Finding]:
    is_spared = "drain" in site.options("SuspendExcStates") or node in expand(site.text("SuspendExcNodes"))
    if not site.text("SuspendProgram") or is_spared:
        return
    fix = "Add to slurm.conf:  SuspendExcStates=DRAIN  (before 23.02, list the GPU nodes in SuspendExcNodes)"
    if "idle_on_node_suspend" in site.options("SlurmctldParameters"):
        text = "With idle_on_node_suspend, power saving clears slurmrecover's drains, and returns bad GPUs to service."
        yield Finding("power saving", "problem", text, fix)
    else:
        yield Finding("power saving", "advice", "Slurm may switch a drained node off in the middle of its repair.", fix)


async def scheduling(slurm: SlurmCommands, site: Site, partition: str) -> list[Finding]:
    """The question that decides whether a job gives up its nodes."""
    findings = []
    if site.text("JobSubmitPlugins"):
        text = (
            "A job_submit plugin also sees root's updates to a job. If it rejects one, the restart is delayed by two "
            "minutes."
        )
        findings.append(Finding("job_submit", "advice", text, "Let uid 0 pass, and test with slurmrecover drill."))
    for name, each in (await slurm.reservations()).items():
        if "MAINT" in each.flags and each.starts_wall <= time.time() and not is_ours(name):
            text = (
                f"Jobs in the MAINT reservation {name} ignore other reservations, so they can take a recovering job's "
                "fenced nodes."
            )
            findings.append(
                Finding("reservations", "advice", text, "For ordinary jobs, use a reservation without that flag.")
            )
    if os.getuid() != 0:
        return findings
    try:
        await slurm.forecast(partition, "", Demands(("--gres=gpu:1",), nodes=1, time_limit=60), "", (), 0)
    except SlurmUnavailableError:
        raise
    except SlurmError as error:
        text = (
            "The daemon must look for spare nodes as the job's owner, which finds only idle nodes while jobs are "
            f"queued. {error}"
        )
        return [*findings, Finding("spares", "advice", text, "Make sbatch --test-only work for root.")]
    return [
        *findings,
        Finding("spares", "ok", "sbatch --test-only works for root, so the daemon can look for spare nodes."),
    ]


def scheduler(site: Site, config: Config) -> Iterator[Finding]:
    options, found = site.options("SchedulerParameters"), []

    def number(key: str, default: int) -> int:
        return int(options[key]) if options.get(key, "").isdigit() else default

    if deferring := sorted(options.keys() & {"defer", "defer_batch"}):
        text = (
            f"With {deferring[0]}, a restart can wait for the next scheduling cycle, {number('sched_interval', 60)} s "
            "apart."
        )
        found.append((text, "Remove it from SchedulerParameters, or lower sched_interval."))
    if (delay := number("batch_sched_delay", 3)) and not config.slurm.nudge:
        text = f"batch_sched_delay adds up to {delay} s to a restart."
        found.append((text, "Set it to 0 in SchedulerParameters, or read about slurm.nudge in docs/admin.md."))
    if (pause := number("sched_min_interval", 2) / 1e6) >= 1:
        found.append((f"sched_min_interval adds up to {pause:g} s to a restart.", "Lower it in SchedulerParameters."))
    if wait := site.number("CompleteWait", 0):
        found.append((f"CompleteWait stops scheduling for up to {wait} s while a job ends.", "Set CompleteWait=0."))
    if (wait := site.number("KillWait", 30)) >= config.jobs.stuck_timeout:
        found.append(
            (f"With KillWait={wait}, a job that is slow to exit counts as stuck.", "Raise jobs.stuck_timeout above it.")
        )
    yield from (Finding("scheduler", "advice", text, fix) for text, fix in found)
    if not found:
        yield Finding("scheduler", "ok", "No setting slows a restart.")


def slow_steps(site: Site) -> Iterator[Finding]:
    if (limit := site.number("UnkillableStepTimeout", 60)) < _SECONDS_FOR_A_LOST_SRUN:
        text = (
            f"A job step that is requeued as it starts can take over {limit} s to end, and Slurm then drains its node."
        )
        yield Finding("UnkillableStepTimeout", "advice", text, "Add to slurm.conf:  UnkillableStepTimeout=120")


def reboots(site: Site, config: Config) -> Iterator[Finding]:
    if config.actions.reboot and not site.text("RebootProgram"):
        fix = "Add to slurm.conf:  RebootProgram=/sbin/reboot"
        yield Finding("reboot", "problem", "actions.reboot is on, but Slurm cannot reboot a node.", fix)


async def plugin(slurm: SlurmCommands) -> list[Finding]:
    done = await slurm.programs.run("sbatch", "--help", tolerate="")
    if "--recover" in done.output:
        return [Finding("plugin", "ok", "sbatch has --recover here.")]
    if "recover.so" in done.errors:
        return [Finding("plugin", "problem", "Slurm cannot load recover.so.", "slurmrecover build-plugin")]
    return [Finding("plugin", "ok", "The SPANK plugin is not loaded here, so options go in --comment=recover.")]


async def clock(slurm: SlurmCommands) -> list[Finding]:
    asked = time.time()
    found = re.search(r"output at .*\(([0-9]+)\)", (await slurm.programs.run("sdiag")).output)
    if found is None:
        return [Finding("clock", "unknown", "sdiag does not give the controller's time.", "See chronyc tracking.")]
    # The controller's time is in whole seconds, from some moment during the call.
    skew = max(int(found[1]) - time.time(), asked - int(found[1]) - 1, 0)
    if skew < _CREDENTIAL_SKEW:
        return [Finding("clock", "ok", "This node's clock agrees with the controller's.")]
    harm = (
        "munge may reject its credentials"
        if skew > _MUNGE_SKEW
        else "a restarted job can fail with 'Job credential revoked'"
    )
    return [
        Finding(
            "clock",
            "problem",
            f"This node's clock differs from the controller's by {skew:.0f} s, so {harm}.",
            "Run chrony on both.",
        )
    ]


async def numbering(
    slurm: SlurmCommands, config: Config, node: str, gpus: Sequence[Gpu], status: wire.Status | None
) -> list[Finding]:
    def problem(text: str, fix: str) -> list[Finding]:
        return [Finding("numbering", "problem", text, fix)]

    try:
        in_file = await gres.find_order(slurm, config.slurm.conf, node, gpus)
    except SlurmRecoverError as error:
        if not config.gpus.gres_order:
            return [from_error("numbering", error, "List the device minors in gpus.gres_order.")]
        in_file = None
    order = gres.devices_of(gpus, config.gpus.gres_order) or in_file or []
    numbered = gres.with_gres_indexes(gpus, order)
    if in_file is not None and in_file != order:
        text = f"gpus.gres_order differs from gres.conf, which gives {[minor for minor, _ in in_file]}."
        return problem(text, "Remove gpus.gres_order, unless you know that Slurm's order is yours.")
    if missing := [device for device in order if device not in gres.devices_of(gpus, [gpu.minor for gpu in gpus])]:
        return problem(f"The driver has no GPU for /dev/nvidia{missing[0][0]}.", "Fix the node, or gres.conf.")
    if (count := (await slurm.node(node)).gpus) != len(order):
        return problem(
            f"Slurm gives the node {count} GPUs, but gres.conf or gpus.gres_order lists {len(order)}.",
            "Make Gres= in slurm.conf agree with gres.conf.",
        )
    if status and {each.gpu.pci: each.gpu.indexes() for each in status.gpus} != {
        gpu.pci: gpu.indexes() for gpu in numbered
    }:
        return problem(
            "The daemon numbered the GPUs before they or gres.conf changed.", "systemctl restart slurmrecover"
        )
    places = sorted((index, gpu.minor) for gpu in numbered for index in gpu.indexes())
    return [
        Finding("numbering", "ok", f"Slurm's GPUs 0 to {count - 1} are the devices {[minor for _, minor in places]}.")
    ]
