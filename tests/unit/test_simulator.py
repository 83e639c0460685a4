import json
import os
import pty
import random
import subprocess
import sys

import pytest

from slurmrecover.config.schema import Actions, Config
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.simulator.assumptions import DAY, HOUR, Assumptions
from slurmrecover.simulator.cluster import Cluster
from slurmrecover.simulator.forecast import forecast
from slurmrecover.simulator.job import Loss, Way
from slurmrecover.simulator.schedule import LOST_NODE, PlannedFault

pytestmark = pytest.mark.extended

PLAIN = {"hangs": 0, "lost_nodes": 0}


def ways(config=None, faults=400, seed=0, **given):
    assumptions = Assumptions(**given)
    return forecast(assumptions, config or Config(), faults * assumptions.mtbf, seed).ways


@pytest.mark.parametrize(("gpus", "start_up"), [(1024, 300), (16_384, 120), (131_072, 30)])
def test_it_agrees_with_the_closed_formula(gpus, start_up):
    given = Assumptions(gpus=gpus, start_up=start_up, **PLAIN)
    found = forecast(given, Config(), 1000 * given.mtbf).ways
    warm = given.in_place - given.imports * start_up
    cases = [(Way.IN_PLACE, warm, given.stall), (Way.REQUEUE, given.requeue + given.write, given.stall)]
    for way, restart, stall in cases + [(Way.STOCK, given.stock_requeue, given.write)] * (gpus < 100_000):
        interval = found[way].snapshot_every
        formula = (1 - (restart + start_up + given.load + interval / 2) / given.mtbf) / (1 + stall / interval)
        assert found[way].effective_time == pytest.approx(formula, abs=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_all_time_is_accounted_for_and_the_job_never_stays_down(seed):
    chance = random.Random(seed)
    given = {name: chance.choice([0, 0.1, 0.5]) for name in ("hangs", "lost_nodes", "incurable")}
    given |= {name: chance.choice([0.5, 30, 400]) for name in ("start_up", "write", "reset", "reboot")}
    gpus, config = chance.choice([2, 64, 4096]), Config(actions=Actions(reboot=seed % 2 == 0, reload=seed % 3 == 0))
    given |= {"gpus": gpus, "gpu_mtbf": gpus * chance.choice([300, HOUR]), "repair": chance.choice([60, HOUR])}

    spares = chance.choice([0, 1]) if given["gpu_mtbf"] / gpus == HOUR else None

    for figures in ways(config, 200, seed, spares=spares, **given).values():
        assert min(figures.lost.values()) >= 0
        assert figures.effective_time + sum(figures.lost.values()) == pytest.approx(1)
        assert figures.counts["interruptions"] >= 20


def test_the_cores_policy_decides_who_needs_a_person():
    cautious, bold = (ways(Config(actions=Actions(reboot=each)), gpus=16_384)[Way.IN_PLACE] for each in (False, True))
    assert cautious.counts["reboots"] == 0 < bold.counts["reboots"]
    assert bold.counts["for_a_person"] < 0.7 * cautious.counts["for_a_person"]
    assert bold.spares_needed < cautious.spares_needed


def test_only_a_restart_in_place_whose_standby_is_ready_is_spared_the_imports():
    given = {"gpus": 16_384, "start_up": 100, "imports": 0.6, "faults": 200, **PLAIN}
    ready, slow = ways(**given), ways(**given, warming=30 * DAY)[Way.IN_PLACE]

    def imports_for_the_rest(figures):
        return figures.lost["imports"] / figures.lost["start_up"]

    for cold in (ready[Way.STOCK], ready[Way.REQUEUE], slow):
        assert imports_for_the_rest(cold) == pytest.approx(60 / 40, rel=0.02)
    assert imports_for_the_rest(ready[Way.IN_PLACE]) < 0.06


@pytest.mark.parametrize("way", [Way.IN_PLACE, Way.REQUEUE])
def test_with_a_peer_a_lost_node_costs_the_time_since_the_last_whole_copy(way):
    given = {"gpus": 16_384, "hangs": 0, "lost_nodes": 1, "snapshot_every": 60, "persist_every": 600, "transfer": 20}
    found = ways(**given)[way]
    seconds = found.lost["redone"] * 400 * Assumptions(gpus=16_384).mtbf
    assert seconds / found.counts["interruptions"] == pytest.approx(30 + 20, rel=0.1)


@pytest.mark.parametrize(("way", "notice", "restart"), [(Way.REQUEUE, 30, 17), (Way.STOCK, 300, 147)])
def test_only_stock_slurm_waits_for_its_own_timers_after_a_dead_node(way, notice, restart):
    cluster = Cluster(Assumptions(gpus=64), way, Config())

    cluster.run([PlannedFault(1000, 1, 0, LOST_NODE, False, DAY)], 5000)

    assert (cluster.job.lost[Loss.NOTICE], cluster.job.lost[Loss.RESTART]) == pytest.approx((notice, restart))


@pytest.mark.parametrize(
    ("peers", "place", "later", "kept"),
    [(1, 0, 50, 0), (1, 2, 144, 0), (1, 2, 146, 120), (1, 3, 50, 120), (2, 2, 50, 120)],
)
def test_a_node_that_dies_before_its_neighbours_copies_are_renewed_takes_the_snapshots(peers, place, later, kept):
    fast = {"hang_notice": 0, "in_place": 0, "imports": 0, "snapshot_every": 60, "persist_every": HOUR}
    cluster = Cluster(Assumptions(gpus=64, peers=peers, **fast), Way.IN_PLACE, Config())
    faults = [PlannedFault(at, where, 0, LOST_NODE, False, DAY) for at, where in ((150, 1), (150 + later, place))]

    cluster.run(faults, 151 + later)

    assert cluster.job.progress == kept


def test_without_a_peer_a_lost_node_costs_the_time_since_the_last_file():
    given = {"gpus": 16_384, "peers": 0, "hangs": 0, "snapshot_every": 60, "persist_every": 600}
    none, every = (ways(lost_nodes=share, faults=1000, **given)[Way.IN_PLACE] for share in (0, 1))
    mtbf = Assumptions(gpus=16_384).mtbf
    assert none.lost["redone"] * mtbf == pytest.approx(30, rel=0.15)
    assert every.lost["redone"] * mtbf == pytest.approx(320, rel=0.15)


def test_the_spares_that_are_needed_are_enough_and_half_are_not():
    needed = ways(gpus=16_384)[Way.IN_PLACE].spares_needed
    enough, short = (ways(gpus=16_384, spares=each)[Way.IN_PLACE] for each in (needed, needed // 2))
    assert enough.lost["no_spare"] < 0.005 and short.lost["no_spare"] > 0.1


def test_no_work_is_redone_without_a_fault():
    for figures in forecast(Assumptions(gpus=8), Config(), DAY).ways.values():
        assert (figures.counts["faults"], figures.lost["redone"]) == (0, 0)
        assert figures.effective_time == pytest.approx(1 - figures.lost["checkpoints"])


def test_files_come_no_faster_than_they_are_written():
    found = ways(faults=10, gpus=16_384, write=600, persist_every=60, stock_stall=0.1)
    assert all(each.persist_every >= 599 for each in found.values())


def test_a_stock_job_that_saves_in_the_background_loses_half_an_interval_and_the_write():
    given = Assumptions(gpus=16_384, stock_stall=1, **PLAIN)
    stock = forecast(given, Config(), 1000 * given.mtbf).ways[Way.STOCK]
    assert stock.lost["checkpoints"] == pytest.approx(1 / stock.persist_every, rel=0.1)
    redone = stock.lost["redone"] * 1000 * given.mtbf / stock.counts["interruptions"]
    assert redone == pytest.approx(stock.persist_every / 2 + 19, rel=0.1)


@pytest.mark.parametrize("action", ["drain", "requeue"])
def test_a_config_that_recovers_nothing_is_refused(action):
    with pytest.raises(SlurmRecoverError, match=f"actions.{action}"):
        ways(Config(actions=Actions(**{action: False})), gpus=8)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--gpus 100", []),
        ("--gpus 16,384 --days 7d", ["more --days"]),
        ("--gpus 512 --days 30", ["more --days"]),
        ("--gpus 16384 --spares 10", ["Raise --spares"]),
    ],
)
def test_advice_is_given_only_where_it_helps(run_cli, options, advice):
    text = run_cli("simulate", *options.split()).stdout
    assert "Effective training time" in text
    assert [each for each in ("more --days", "Raise --spares", "budgets.drains") if each in text] == advice


def test_the_command_prints_plots_and_reads_a_trace(run_cli, tmp_path):
    events = [
        {"node_id": f"n{day % 7}", "event_time": day + later, "event_type": kind}
        for day in range(50)
        for later, kind in ((0.5, "fault_start"), (1, "fault_end"))
    ]
    (trace := tmp_path / "trace.json").write_text(json.dumps(events), encoding="utf-8-sig")
    options = ("simulate", "--gpus=160", "--trace", trace, "--trace-nodes=10", "--start-up=2m", "--lost-nodes=20%")

    found = json.loads(run_cli(*options, "--json", "--restart=requeue").stdout)
    text = run_cli(*options, "--plot", tmp_path / "plot.html").stdout

    assert (
        found["effective_time"] == found["ways"]["requeue"]["effective_time"] > found["ways"]["stock"]["effective_time"]
    )
    assert (found["counts"]["faults"], found["assumptions"]["gpu_mtbf"]) == (100, 80 * DAY)
    assert f"{found['effective_time']:.1%}" in text and "a fault every 12h in the trace" in text
    assert all(f"--{name.replace('_', '-')} " in text for name in found["assumptions"])
    assert "GPU-hours lost" in (tmp_path / "plot.html").read_text()
    half = ("simulate", "--gpus=80", *options[2:])
    assert "give a longer trace" in run_cli(*half).stdout and "give more --days" in run_cli(*half, "--days=9").stdout


def test_a_terminal_sees_the_progress_and_the_output_stays_clean():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "slurmrecover", "simulate", "--gpus=16384", "--days=2", "--json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"})

    assert b"Simulating" in (shown := os.read(ours, 1 << 16)) and b"100%" in shown
    assert json.loads(result.stdout)["days"] == 2


def test_no_outage_of_a_trace_is_taken_for_a_hang(run_cli, tmp_path):
    events = [{"node_id": "n17", "event_time": 2.5, "event_type": "fault_start"}]
    events += [{"node_id": "n17", "event_time": 3.1, "event_type": "fault_end"}]
    (trace := tmp_path / "trace.json").write_text(json.dumps(events))

    found = json.loads(run_cli("simulate", "--gpus=512", "--trace", trace, "--trace-nodes=64", "--json").stdout)

    assert [way["spares_needed"] for way in found["ways"].values()] == [1, 1, 1]
    assert found["assumptions"]["hangs"] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--gpus 0", "not in the range"),
        ("--gpus 8 --spares -1", "not in the range from 0"),
        ("--gpus 8 --start-up soon", "not a duration"),
        ("--gpus 8 --gpu-mtbf 20000", "as in 20000h"),
        ("--gpus 8 --fault-every 3", "as in 3h"),
        ("--gpus 8 --fault-every 0", "at least 1ms"),
        ("--gpus 8 --gpu-mtbf 5y", "units s, m, h and d"),
        ("--gpus 16k", "write it out"),
        ("--gpus 8 --days nan", "not a number of days"),
        ("--gpus 8 --plot trace.json", "end the name in .html"),
        ("--gpus 8 --stall 0", "at least 1ms"),
        ("--gpus 8 --hangs 20", "write 0.1 or 10%"),
        ("--gpus 8 --hangs 0.9", "keep their sum"),
        ("--gpus 8 --fault-every 1s --days 100", "fewer --days"),
        ("--gpus 8 --fault-every 1h --gpu-mtbf 1h", "with only one of"),
        ("--gpus 8 --trace /dev/null", "go together"),
        ("--gpus 8 --trace /dev/null --trace-nodes 4", "is not a list of"),
        ("--gpus 8 --trace /dev/null --trace-nodes 4 --hangs 0.1", "leave out --hangs and --incurable"),
        ("--gpus 8 --trace /dev/null --trace-nodes 4 --incurable 0", "leave out --hangs and --incurable"),
        ("--gpus 8 --days 1 --plot /nowhere/plot.html", "cannot be written"),
    ],
)
def test_bad_input_is_named(run_cli, options, words):
    result = run_cli("simulate", *options.split())
    assert result.returncode and words in result.stderr and "Traceback" not in result.stderr
