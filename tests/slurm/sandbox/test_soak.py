"""Proof that the judge of benchmarks/soak can fail. The soak itself must not run on the host, at any length."""

import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[3] / "benchmarks/soak"
sys.path.append(str(SOAK))
import judge  # noqa: E402
from jobs import expected  # noqa: E402


def logged(*runs):
    return judge.read_runs(
        "".join(
            f"Name=j JobState={state} StartTime=2026-01-01T00:{minute:02}:00 EndTime=2026-01-01T00:{minute:02}:30 "
            f"NodeList={nodes}\n"
            for minute, (state, nodes) in enumerate(runs)
        )
    )


def verdict(runs, kind="checkpointer", hits=("n2",), cancelled=False, result=None):
    runs = logged(*runs)
    at = runs["j", 0][0].ended - 1
    blows, results = [judge.Blow(at, node, "contained-ecc") for node in hits], f"j.0.0 {result or expected(5)[0]}"
    return list(judge.findings([judge.Submission("j", kind, 5)], {"j": at} if cancelled else {}, blows, runs, results))


RECOVERED = [("REQUEUED", "n[1-2]"), ("COMPLETED", "n3")]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"runs": RECOVERED, "result": 1}, "has a wrong result"),
        ({"runs": RECOVERED, "cancelled": True}, "was revived"),
        ({"runs": RECOVERED, "kind": "no-requeue"}, "without its consent"),
        ({"runs": RECOVERED, "hits": ["n3"]}, "without a fault"),
        ({"runs": [RECOVERED[0], *RECOVERED]}, "twice for one"),
        ({"runs": [("FAILED", "n2")]}, "was lost"),
    ],
)
def test_the_judge_finds_each_harm(case, words):
    assert not verdict(RECOVERED)
    [finding] = verdict(**case)
    assert words in finding


@pytest.mark.parametrize(("killed_after", "is_lost"), [(-1, True), (3, False), (7, True)])
def test_a_finished_job_that_runs_again_is_excused_only_by_a_controller_killed_just_after(killed_after, is_lost):
    runs = logged(("COMPLETED", "n2"), ("FAILED", "n3"))
    kill = judge.Blow(runs["j", 0][0].ended + killed_after, "n2", judge.AMNESIA)
    found = judge.findings([judge.Submission("j", "checkpointer", 5)], {}, [kill], runs, f"j.0.0 {expected(5)[0]}")
    assert any("was lost" in each for each in found) == is_lost


def test_a_harmless_fault_is_no_reason_for_a_requeue():
    runs = logged(*RECOVERED)
    blows = [judge.Blow(runs["j", 0][0].ended - 1, "n2", "log-flood")]
    [finding] = judge.findings([judge.Submission("j", "checkpointer", 5)], {}, blows, runs, f"j.0.0 {expected(5)[0]}")
    assert "without a fault" in finding


@pytest.mark.parametrize(
    ("kind", "fault", "resumed", "pause", "words"),
    [
        ("checkpointer", "contained-ecc", 98, 10, None),
        ("checkpointer", "contained-ecc", 0, 10, "went back"),
        ("checkpointer", "power-cut", 0, 10, None),
        ("two-nodes", "power-cut", 0, 10, "went back"),
        ("in-place", "contained-ecc", 98, 200, "stranded"),
    ],
)
def test_the_judge_finds_lost_work(kind, fault, resumed, pause, words):
    runs, steps = {("j", 0): [judge.Run(0, 1000, ("n1", "n2"), "COMPLETED")]}, [(50, 100), (50 + pause, resumed)]
    found = judge.lost_work([judge.Submission("j", kind, 5)], [judge.Blow(50, "n2", fault)], runs, {("j", 0): steps})
    assert [words in each for each in found] == [True] * bool(words)
