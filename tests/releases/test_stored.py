"""What the last release stored opens whole."""

import itertools
import json
import runpy
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from collector import with_slow_postgres
from node import Node

from slurmrecover import Checkpointer
from slurmrecover.config import golden
from slurmrecover.core.model.anomalies import read_anomalies
from slurmrecover.core.model.job_history import read_history
from slurmrecover.core.recovery.machine import story
from slurmrecover.daemon.journal import Cursor, Journal
from slurmrecover.fleet import exports, pages
from slurmrecover.fleet.credentials import Credentials
from slurmrecover.fleet.importing import past
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store import imports
from slurmrecover.fleet.store.database import Database

MOMENTS = (
    *("resetting", "verifying", "quarantined"),
    *("fencing", "grace", "two-jobs", "flushing", "expedited", "starting", "to-be-held", "in-place", "fallen-back"),
)


def plain(value):
    return json.loads(msgspec.json.encode(value))


def lost(old, new, path=""):
    """The paths of all in `old` that `new` lacks or has changed. It may have gained fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for key in old for each in lost(old[key], new.get(key, ...), f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), path)
    return [] if old == new else [path]


@pytest.fixture(scope="module")
def journals(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("journals")
    told = release.write("journals", folder)
    assert set(told) == set(MOMENTS)
    return folder, told


@pytest.fixture(params=MOMENTS)
def journal(request, journals, tmp_path):
    folder, told = journals
    return Journal(shutil.copytree(folder / request.param, tmp_path / "state")), told[request.param]


def as_version_1(recovery):
    """Its fields were flat, and some that are derived now were stored."""
    flat = plain(recovery)
    for group in ("save", "restarts", "placement"):
        flat |= flat.pop(group)
    if "expediting" in flat["entered"]:
        flat["entered"]["flushing"] = flat["entered"].pop("expediting")
    return flat | {
        "phase": flat["phase"].replace("expediting", "flushing"),
        "options": {key: flat[key] for key in ("signal", "to_batch_shell")},
        "expedited": recovery.is_expedited,
        "in_place": recovery.in_place,
    }


def test_a_journal_opens_whole(journal):
    journal, old = journal
    recoveries = journal.saved_state.recoveries
    state = plain(journal.saved_state) | {"recoveries": {key: as_version_1(each) for key, each in recoveries.items()}}
    # The job's other options are read only when a recovery begins, and stay in its record's comment.
    expected = plain(old["state"])
    for each in expected["recoveries"].values():
        each["options"] = {key: each["options"][key] for key in ("signal", "to_batch_shell")}
        # What the job asks of a node is read from Slurm again, which has it in full.
        each["allocation"]["share"] = {"gpus": each["allocation"]["share"]["gpus"]}
        del each["allocation"]["whole_node"], each["allocation"]["has_constraint"]

    assert (journal.news, journal.problem, journal.saved_cursor) == ([], "", Cursor(41, posted=3))
    assert lost(expected, state) == []
    assert plain({key: story(each) for key, each in recoveries.items()}) == old["stories"]
    assert old["events"] and lost(old["events"], plain(journal.events(0, 1000, None))) == []
    assert lost(old["history"], plain(journal.stories(7, None))) == []
    assert lost(old["samples"], plain(journal.samples(None, 10))) == []
    assert lost(old["trends"], plain(journal.trends())) == []
    assert journal.read("SELECT phase, outcome FROM actions", {}) == [("draining", "done"), ("resetting", None)]


def test_the_core_goes_on_from_a_journal_as_the_last_release_would_have(journal):
    journal, old = journal
    node = Node(journal.saved_state.policy)
    node.state, node.now, node.history = journal.saved_state, old["now"], []

    node.restart()
    node.run()

    assert [phase.value.replace("expediting", "flushing") for phase in node.phases()] == old["goes_on"]
    assert plain({key: each.phase for key, each in node.state.incidents.items()}) == old["ends"]
    assert node.state.recoveries == {}


def test_a_jobs_history_and_anomalies(release, tmp_path):
    old = release.write("comment", tmp_path)

    assert plain(read_history(old["comment"])) == old["trail"]
    assert plain(read_anomalies(old["comment"])) == old["sightings"]


def is_kept(old, new):
    """All that was there, but for the prose, which may be reworded."""
    if isinstance(old, dict):
        return all(is_kept(value, new[key]) for key, value in old.items() if key != "notices")
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_kept, old, new))
    return old == new or (isinstance(old, str) and " " in old)


@with_slow_postgres
def test_a_fleet_database_shows_the_same_figures_and_its_imports_can_be_undone(release, location, tmp_path):
    def shown(route):
        with database.reading() as connection:
            selection = Selection(connection, {"range": "all"}, old["now"])
            return plain(exports.as_plain_data(pages.ROUTES[route](selection), selection))

    (tmp_path / "location").write_text(location)
    old = release.write("fleet", tmp_path)
    database = Database(location, must_exist=True)

    assert [route for route, page in old["pages"].items() if not is_kept(page, shown(route))] == []
    assert "Xid 48" in json.dumps(old["pages"]) and len(old["pages"]) == 8
    listed = [(each["faults"], each["model"], each["fleet_size"]) for each in past.listed(database)]
    assert listed == [(2, "V100", 10), (1, "", None)]
    with database.writing() as connection:
        imports.undo(connection, 2)
    assert shown("/trends")["figures"]["faults"] == old["pages"]["/trends"]["figures"]["faults"] - 1
    for route, key in (("/trends", "rate"), ("/impact", "out_gpu_hours")):
        assert shown(route)["figures"][key] == pytest.approx(old["pages"][route]["figures"][key])
    database.close()


def test_a_collectors_credentials(release, tmp_path):
    issue = ("-m", "slurmrecover", "fleet", "token", "--credentials", path := tmp_path / "credentials")
    tokens = [release.run(*issue, *owner).strip() for owner in (("--node", "n1"), ("--viewer", "ada"))]

    credentials = Credentials(path, pytest.fail)

    assert [credentials.identify(each) for each in (*tokens, "other")] == [("node", "n1"), ("viewer", "ada"), None]


def test_a_golden_config(release, tmp_path):
    old = release.write("golden", tmp_path)

    assert plain(golden.load(tmp_path / "golden.yaml")) == old


def test_an_installation_is_upgraded_and_removed_by_its_manifest(release, run_cli, tmp_path):
    release.run("-m", "slurmrecover", "install", "--root", tmp_path)
    assert (tmp_path / "etc/slurmrecover/installed.json").exists()

    for command in ("install", "uninstall"):
        done = run_cli(command, "--root", tmp_path)
        assert done.returncode == 0 and "edited" not in done.stdout, done.stdout + done.stderr

    assert list(tmp_path.iterdir()) == []


def test_checkpoints(release, tmp_path):
    old = release.write("checkpoints", tmp_path)

    with Checkpointer(tmp_path / "plain", state := {"sum": np.zeros(4), "seen": []}) as ckpt:
        assert list(ckpt.steps(8)) == [6, 7]
    assert state["sum"].tolist() == [15] * 4 and state["seen"] == [0, 1, 2, 3, 4, 5]

    with Checkpointer(tmp_path / "deep", state := {"sum": np.zeros(4), "seen": [], "nested": {}}) as ckpt:
        assert ckpt.restore() == old["step"] == 5
    nested = state["nested"]
    for _ in range(old["depth"]):
        nested = nested["a"]
    assert nested["leaf"].tolist() == [0, 1, 2]


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore")
def test_the_callbacks_checkpoints(release, tmp_path):
    expected, jobs = (
        release.write("trainers", tmp_path),
        runpy.run_path(str(Path(__file__).parent / "writers/trainers.py")),
    )

    for name, step in itertools.product(expected, (3, 5)):
        jobs[name](model := jobs["Network"](None), tmp_path / f"{name} {step}")

        assert ([each.tolist() for each in model.parameters()], model.steps) == (expected[name], 9 - step), (name, step)
