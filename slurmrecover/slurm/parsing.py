"""Reads the output of Slurm's commands. Names and comments in it are users' text, and can imitate fields."""

import posixpath
import re
import secrets
from collections import Counter

from msgspec.structs import replace

from slurmrecover.core.model.slurm import (
    DOWN_BY_SLURM,
    Allocation,
    Demands,
    Dependent,
    JobRecord,
    NodeGroup,
    NodeRecord,
    Reservation,
    Resources,
    RunLimits,
    Slurmd,
)
from slurmrecover.slurm.hostlist import expand, numbers

JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset", "State", "Reason", "RestartCnt", "UserID"),
    *("Partition", "NodeList", "Reservation", "Requeue", "BatchFlag", "DerivedEC", "PriorityLong", "GroupID"),
    *("Nice", "NumNodes", "StartTime", "Name", "Comment", "admin_comment"),
    *("Account", "UserName", "BatchHost", "WorkDir", "StdOut", "StdErr"),
)
DEPENDENT_FIELDS = ("JobID", "UserID", "Name", "Dependency", "StartTime")
GROUP_FIELDS = ("NodeList", "StateComplete", "Gres", "Reason", "TimeStamp", "User")
SLURMD_FIELDS = ("NodeList", "NodeAddr", "Port", "StateComplete", "Reason")
NODE_FIELDS = (
    "PartitionName",
    "StateComplete",
    "Reason",
    "Weight",
    "Gres",
    "GresUsed",
    "features_act",
    "Comment",
    "TimeStamp",
)

_STATE_LINES = ("Priority", "JobState", "Requeue", "Partition", "NodeList", "NumNodes")
_OUT_OF_SERVICE = {"DOWN", "DRAIN", "FAIL", "REBOOT_REQUESTED", "REBOOT_ISSUED"}
_PROMISED = {"PLANNED", "RESERVED", "MAINTENANCE"}
_GPUS = re.compile(r"(?:^|,)gpu(?::([^:,]*))??:([0-9]+)(?:\(([^)]*)\))?(?=$|,)")
_SLICES = re.compile(r"(?:^|,)(?:shard|mps)(?::[^:,]*)??:[0-9]+\(([^)]*)\)")
_SLICE_COUNTS = re.compile(r"(?:^|,)(?:shard|mps)(?::[^:,]*)??:([0-9]+)(?=$|[,(])")
_PATTERN = re.compile(r"%([0-9]{0,3})(.)")
_SHARE = re.compile(r" +Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(\S*)")


class Table:
    """Columns for squeue or sinfo, parted by a word that nobody could have put into a comment."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        self._fields = fields
        self._separator = f"x{secrets.token_hex(8)}"
        self.option = "--Format=" + ",".join(f"{field}:0{self._separator}" for field in fields)

    def rows(self, output: str) -> list[dict[str, str]]:
        cells = ["" if cell == "(null)" else cell for cell in output.split(self._separator)]
        width = len(self._fields)
        return [
            dict(zip(self._fields, [cells[start].strip(), *cells[start + 1 : start + width]], strict=True))
            for start in range(0, len(cells) - width, width)
        ]


def job_record(row: dict[str, str]) -> JobRecord:
    target = f"{row['HetJobID']}+{row['HetJobOffset']}" if row["HetJobOffset"].isdigit() else row["JobID"]
    return JobRecord(
        id=int(row["JobID"]),
        target=f"{row['ArrayJobID']}_{row['ArrayTaskID']}" if row["ArrayTaskID"].isdigit() else target,
        name=row["Name"],
        state=row["State"],
        reason=row["Reason"],
        restarts=int(row["RestartCnt"]),
        uid=int(row["UserID"]),
        partition=row["Partition"],
        node_list=row["NodeList"],
        requeueable=row["Requeue"] == "1",
        batch=row["BatchFlag"] != "0",
        step_failed=row["DerivedEC"] not in ("0", "0:0"),
        priority=int(row["PriorityLong"]),
        nice=int(row["Nice"]),
        started_wall=float(row["StartTime"]) if row["StartTime"].isdigit() else None,
        comment=row["Comment"],
        admin_comment=row["admin_comment"],
        reservation=row["Reservation"],
        node_count=int(row["NumNodes"]) if row["NumNodes"].isdigit() else 0,
        gid=int(row["GroupID"]),
        output_paths=output_paths(row),
        user=row["UserName"],
        account=row["Account"],
        batch_host=row["BatchHost"] if row["BatchFlag"] != "0" and row["HetJobOffset"] in ("0", "N/A") else "",
    )


def with_state(job: JobRecord, shown: str) -> JobRecord | None:
    """From `scontrol show job`. None if a user's text imitates a field, which then is there twice."""
    lines = [re.findall(rf"^   {name}=.*", shown, re.MULTILINE) for name in _STATE_LINES]
    if not shown.startswith(f"JobId={job.id} ") or any(len(found) != 1 for found in lines):
        return None
    facts = " ".join(found[0] for found in lines)
    return replace(
        job,
        state=_field(facts, "JobState"),
        reason=_field(facts, "Reason"),
        restarts=int(_field(facts, "Restarts")),
        priority=int(_field(facts, "Priority")),
        partition=_field(facts, "Partition"),
        node_list=_field(facts, "NodeList"),
        node_count=int(count) if (count := _field(facts, "NumNodes")).isdigit() else 0,
    )


def dependent(row: dict[str, str], job: JobRecord) -> Dependent | None:
    dependency = re.sub(r"\(\w+\)|_\*", "", row["Dependency"])
    awaited = set(re.findall(r":([0-9_]+)", dependency))
    is_next = "singleton" in dependency and (row["Name"], row["UserID"]) == (job.name, str(job.uid))
    if not is_next and awaited.isdisjoint({str(job.id), job.whole, job.whole.partition("_")[0]}):
        return None
    return Dependent(row["JobID"], dependency, float(row["StartTime"]) if row["StartTime"].isdigit() else None)


def output_paths(row: dict[str, str]) -> tuple[str, ...]:
    """The batch script's files, with sbatch's patterns filled in."""
    is_task = row["ArrayTaskID"].isdigit()
    default = "slurm-%A_%a.out" if is_task else "slurm-%j.out"
    values = {
        **dict.fromkeys("jJ", row["JobID"]),
        **dict.fromkeys("nt", "0"),
        "A": row["ArrayJobID"] if is_task else row["JobID"],
        "a": row["ArrayTaskID"] if is_task else "4294967294",
        "N": row["BatchHost"],
        "s": "batch",
        "u": row["UserName"],
        "x": row["Name"],
        "%": "%",
    }

    def fill(found: re.Match[str]) -> str:
        value = values.get(found[2], found[0])
        return value.zfill(min(10, int(found[1] or 0))) if value.isdigit() and found[2] in "AajJnt" else value

    # For a file that was not named, squeue makes one up that is wrong for arrays.
    unnamed = ("", f"{row['WorkDir']}/slurm-{row['JobID']}.out")
    patterns = [default if row["StdOut"] in unnamed else row["StdOut"]]
    patterns += [] if row["StdErr"] in unnamed else [row["StdErr"]]
    names = (each.replace("\\", "") if "\\" in each else _PATTERN.sub(fill, each) for each in patterns)
    return tuple(dict.fromkeys(posixpath.join(row["WorkDir"], name) for name in names))


def is_out_of_service(state: str) -> bool:
    return not _OUT_OF_SERVICE.isdisjoint(re.findall(r"[A-Z_]+", state.upper()))


def with_true_state(row: dict[str, str]) -> dict[str, str]:
    """sinfo shows any node as mixed that still has some CPUs allocated, also one that is down."""
    is_down = row["Reason"] in DOWN_BY_SLURM
    return row | {"StateComplete": row["StateComplete"].replace("mixed", "down")} if is_down else row


def node_group(row: dict[str, str]) -> NodeGroup:
    since = float(row["TimeStamp"]) if row["TimeStamp"].isdigit() else None
    facts = (bool(count_gpus(row["Gres"])), is_out_of_service(row["StateComplete"]), row["Reason"], since)
    flags = frozenset(row["StateComplete"].lower().split("+"))
    return NodeGroup(tuple(expand(row["NodeList"])), *facts, row["User"], flags, row.get("Comment", ""))


def reservations(shown: str) -> dict[str, Reservation]:
    """From `scontrol --oneliner show reservations`."""
    return {
        _field(line, "ReservationName"): Reservation(
            _field(line, "Nodes"),
            float(_field(line, "StartTime")),
            float(_field(line, "EndTime")),
            frozenset(_field(line, "Flags").split(",")),
        )
        for line in shown.splitlines()
        if line.startswith("ReservationName=")
    }


def node_record(rows: list[dict[str, str]]) -> NodeRecord:
    """It has a row for each partition."""
    row, state = rows[0], rows[0]["StateComplete"].upper()
    return NodeRecord(
        out_of_service=is_out_of_service(state),
        reason="" if row["Reason"] == "none" else row["Reason"],
        partitions=tuple(each["PartitionName"] for each in rows),
        rebooting="REBOOT" in state,
        weight=int(row["Weight"]),
        is_idle=state.startswith("IDLE"),
        is_completing="COMPLETING" in state,
        gpus=count_gpus(row["Gres"])[""],
        gpus_in_use=count_gpus(row["GresUsed"])[""],
        shares_in_use=sum(map(int, _SLICE_COUNTS.findall(row["GresUsed"]))),
        features=frozenset(filter(None, row["features_act"].split(","))),
        is_allocated=state.startswith(("ALLOCATED", "MIXED")),
        is_promised=not _PROMISED.isdisjoint(state.split("+")),
        comment=row["Comment"],
        reason_time=row["TimeStamp"],
    )


def slurmd(row: dict[str, str]) -> Slurmd:
    state, reason = row["StateComplete"].upper().split("+"), "" if row["Reason"] == "none" else row["Reason"]
    seen = ("NOT_RESPONDING" not in state, "COMPLETING" in state, "DOWN" in state, reason)
    return Slurmd(row["NodeList"], row["NodeAddr"], int(row["Port"]), *seen)


def node_time(shown: str, name: str) -> float | None:
    """From `scontrol show node`."""
    return float(wall) if (wall := _field(shown, name)).isdigit() else None


def block_of(node: str, shown: str) -> str:
    """The nodes of its smallest block, from `scontrol show topology`. Nothing under another topology."""
    blocks = [_field(line, "Nodes") for line in shown.splitlines() if line.startswith("BlockName=")]
    return min((each for each in blocks if node in expand(each)), key=lambda each: len(expand(each)), default="")


def allocation(shown: str, job: JobRecord, nodes: tuple[str, ...], gpus: frozenset[int] | None) -> Allocation:
    """From `scontrol show job`, which does not tell the GPUs, nor all nodes of a job that is ending."""
    facts, tail = _facts(shown, job), shown.rpartition("\n   Command=")[2]
    asked = re.sub(r"\bgres[:/]", "", _field(tail, "TresPerNode")).replace("=", ":")
    kind = re.search(r"\bgpu:([^:,=\s]+)[:=][0-9]", f"{_field(tail, 'TresPerJob')},{_field(tail, 'TresPerTask')}")
    if gpus and not re.search(r"\b(gpu|shard|mps)\b", asked):
        asked = f"{asked},gpu:{f'{kind[1]}:' if kind else ''}{len(gpus)}".lstrip(",")
    return Allocation(
        nodes=nodes,
        gpus=gpus if job.running else None,
        share=Resources(dict(count_gpus(asked)) | ({"": len(gpus)} if gpus else {})),
        required=tuple(expand(_field(facts, "ReqNodeList"))),
        excluded=tuple(expand(_field(facts, "ExcNodeList"))),
        expedited="\n   ExpeditedRequeue=Yes\n" in shown,  # imitating this can only delay the job itself
        mail_user=next(reversed(re.findall(r"\n   MailUser=(.+) MailType=", tail)), ""),
        demands=Demands(
            options=_options(facts, asked, len(nodes), _field(tail, "MemPerTres")),
            account=_field(facts, "Account"),
            constraint=_field(facts, "Features"),
            nodes=len(nodes),
            segment=int(size) if (size := _field(tail, "SegmentSize")).isdigit() else 0,
            time_limit=_seconds(_field(facts, "TimeMin")) or _seconds(_field(facts, "TimeLimit")),
            deadline_wall=float(deadline) if (deadline := _field(facts, "Deadline")).isdigit() else None,
        ),
    )


def run_limits(shown: str, job: JobRecord, wall: float) -> RunLimits:
    """From `scontrol show job`."""
    facts = _facts(shown, job)
    ends, (code, _, signal) = _field(facts, "EndTime"), _field(facts, "ExitCode").partition(":")
    status = 128 + int(signal) if signal.isdigit() and int(signal) else int(code) if code.isdigit() else 0
    is_preempted = _field(facts, "PreemptTime").isdigit()
    return RunLimits(
        _seconds(_field(facts, "TimeLimit")), float(ends) - wall if ends.isdigit() else None, is_preempted, status
    )


def _options(facts: str, gres: str, nodes: int, memory_a_gpu: str) -> tuple[str, ...]:
    # From 26.05 a job that shares its nodes has OverSubscribe=NO too.
    is_exclusive = (_field(facts, "Exclusive") or _field(facts, "OverSubscribe").replace("NO", "NODE")) == "NODE"
    total = re.search(r"\bcpu=([0-9]+)", _field(facts, "ReqTRES") or _field(facts, "TRES") * (not is_exclusive))
    values = {
        "gres": gres,
        "cpus-per-task": str(max(1, int(total[1]) // nodes)) if total and nodes else _field(facts, "MinCPUsNode"),
        "mem": "" if memory_a_gpu else _field(facts, "MinMemoryNode"),  # 0 is all of it
        "mem-per-cpu": "" if memory_a_gpu else _field(facts, "MinMemoryCPU"),
        "mem-per-gpu": re.split("[:=]", memory_a_gpu)[-1],
        "qos": _field(facts, "QOS"),
    }
    flags = ["--exclusive"] * is_exclusive + ["--contiguous"] * (_field(facts, "Contiguous") == "1")
    return (*(f"--{name}={value}" for name, value in values.items() if value), *flags)


def _seconds(limit: str) -> float | None:
    found = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-9]+):([0-9]+)", limit)
    return found and sum(int(each or 0) * unit for each, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def placement(shown: str, job: JobRecord, node: str) -> tuple[tuple[str, ...], frozenset[int]] | None:
    """The job's nodes and its GPUs on this one, from `scontrol --details show job`."""
    shares = [(expand(nodes), gres) for nodes, gres in _SHARE.findall(_facts(shown, job))]
    for nodes, gres in shares:
        if node in nodes:
            indexes = [int(index) for _, _, listed in _GPUS.findall(gres) for index in numbers(listed)]
            indexes += [index for listed in _SLICES.findall(gres) for index in _sliced_gpus(listed)]
            return tuple(name for share in shares for name in share[0]), frozenset(indexes)
    return None


def _facts(shown: str, job: JobRecord) -> str:
    """Of a user's texts, only the name comes before these."""
    start = re.search(rf"^JobId={job.id} [^\n]*?JobName={re.escape(job.name)}\n", shown, re.MULTILINE)
    return shown[start.end() if start else 0 :].partition("\n   Command=")[0]


def _sliced_gpus(listed: str) -> list[int]:
    """Newer releases give each GPU's used and total shards, such as 0/4,3/4, where older ones give IDX:1."""
    if "/" not in listed:
        return [int(index) for index in numbers(listed)]
    return [index for index, part in enumerate(listed.split(",")) if not part.startswith("0/")]


def _field(shown: str, name: str) -> str:
    found = re.search(rf"(?:^|\s){name}=(\S*)", shown)
    return found[1] if found and found[1] != "(null)" else ""


def count_gpus(gres: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for kind, count, _ in _GPUS.findall(gres):
        for name in {"", kind} - {"(null)"}:
            counts[name] += int(count)
    return counts
