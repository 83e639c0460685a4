import json
import re
import shlex

import click
import manual
import pytest
import torch
import yaml
from manual import FENCE, PAGES, ROOT, leaves, options
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import slurmrecover
from slurmrecover.cli import main
from slurmrecover.config import golden as golden_file
from slurmrecover.config import loader, schema

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def find_command(words):
    command, words = main, list(words)
    while isinstance(command, click.Group) and words and re.fullmatch(r"[a-z][a-z-]*", words[0]):
        command = command.get_command(None, name := words.pop(0))
        assert command, f"there is no command {name}"
    return command, words


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page_and_the_figures_name_every_benchmark():
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", prose(PAGES[0]))) == {page.name for page in PAGES[1:]}
    named = set(re.findall(r"benchmarks/(\w+)", (ROOT / "docs/benchmarks.md").read_text()))
    assert named == {each.parent.name for each in ROOT.glob("benchmarks/*/__main__.py")}


@each_page
def test_every_command_that_is_shown_exists_with_its_options(page):
    shell = "".join(manual.blocks("sh", page)).replace("\\\n", "")
    for line in [*shell.splitlines(), *re.findall(r"`([^`]+)`", prose(page))]:
        line = re.sub(r"\s+#.*", "", line)
        for call in re.findall(r"(?:^|bin/|(?:exec|if|--|none|[;|]) )slurmrecover ((?:(?! -- )[^|;>])*)", line):
            command, words = find_command(shlex.split(re.sub(r"[\[\]]", "", call)))
            known = {name for option in options(command) for name in option.opts} | {"--help", "-", "--"}
            assert {word.partition("=")[0] for word in words if word.startswith("-")} <= known, line


def test_the_reference_has_every_command_and_option():
    rows = re.findall(r"^\| `([a-z -]+?)(?: [-A-Z\[.][^`]*)?` \|([^|]*)\|", prose(ROOT / "docs/commands.md"), re.M)
    listed = {name: re.findall(r"--[a-z-]+", cell) for name, cell in rows if name in leaves()}
    apart = ("sandbox", "simulate")
    assert {name: each for name, each in listed.items() if not name.startswith(apart)} == {
        name: [max(option.opts, key=len) for option in options(command)]
        for name, command in leaves().items()
        if not name.startswith(apart)
    }
    promised = prose(ROOT / "docs/commands.md").partition("| `slurmrecover` |")[2].partition("\n")[0]
    assert set(re.findall(r"`(\w+)`", promised)) == set(slurmrecover._HOMES)


@pytest.mark.parametrize("text", manual.blocks("yaml"), ids=lambda text: text.split(":")[0])
def test_every_config_that_is_shown_loads(tmp_path, text):
    (path := tmp_path / "shown.yaml").write_text(text)
    if kinds := yaml.safe_load(text).get("kinds"):
        assert list(golden_file.load(path)) == list(kinds)
    else:
        assert loader.load(path) != schema.Config()


def test_every_other_example_is_well_formed():
    assert all(json.loads(text) for text in manual.blocks("json"))
    assert all(compile(text, "shown", "exec") for text in manual.blocks("python"))


def test_the_readmes_scan_prints_what_it_shows(tmp_path):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    output = manual.run_shell(manual.block("sh", "README.md", " scan "), tmp_path)
    assert manual.block("", "README.md", "Host gpu17") in output


@pytest.mark.extended
def test_the_simulations_that_are_shown_run(tmp_path):
    script = manual.block("sh", "docs/simulate.md", "--plot")
    output = manual.run_shell(f"{script}\nslurmrecover simulate --gpus 16384 --stock-stall 0.3", tmp_path)
    shown = re.search(r"\| 16,384 \| 2 min \|(.*)", prose(ROOT / "docs/benchmarks.md"))[1]
    rows = [re.findall(r"[\d.]+%", row) for row in re.findall("Effective training time(.*)", output)]
    (blocking, *ours), asynchronous = rows[0], rows[-1][0]
    assert [blocking, asynchronous, *ours] == re.findall(r"[\d.]+%", shown)
    assert (tmp_path / "forecast.html").stat().st_size


def test_the_figure_for_a_tuned_stock_slurm_is_the_simulators(tmp_path):
    text = prose(ROOT / "docs/benchmarks.md")
    options, shown = re.search(r"With `(--stock-stall [^`]+)`.*? ([\d.]+%) on 16,384", text).groups()
    output = manual.run_shell(f"slurmrecover simulate --gpus 16384 {options}", tmp_path)
    assert re.search(r"Effective training time +(\S+)", output)[1] == shown


class Interrupted(Exception):
    pass


def run_loop(text, stop_after=None):
    torch.manual_seed(0)
    model, done = torch.nn.Linear(1, 1), []
    optim = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def train(work):
        if len(done) == stop_after:
            raise Interrupted
        optim.zero_grad()
        (loss := (model(torch.ones(1)) - torch.as_tensor(work).sum()).square().sum()).backward()
        optim.step()
        done.append(work)
        return loss

    names = {"model": model, "optim": optim, "state": {"model": model, "optim": optim}, "train": train}
    names |= {"Checkpointer": lambda *given, **how: slurmrecover.Checkpointer(*given, snapshot_every=1, **how)}
    names |= {"data": list(range(12)), "batch_size": 3, "epochs": 5, "total": 20, "wait_for_the_upload": list}
    names |= {"StatefulDataLoader": StatefulDataLoader, "DataLoader": torch.utils.data.DataLoader}
    names |= {"ResumableLoader": slurmrecover.ResumableLoader}
    names |= {"StatefulDistributedSampler": lambda data: StatefulDistributedSampler(data, num_replicas=1, rank=0)}
    text = text.replace("100_000", "20").replace("5000 == 4999", "5 == 4")
    if "with Checkpointer" not in text:
        text = 'with Checkpointer("ckpt", state) as ckpt:\n' + re.sub(r"(?m)^", "    ", text)
    exec(text.replace("from slurmrecover import Checkpointer", ""), names)
    return model.weight.item(), len(done)


# A framework's loop is tested by its example.
OWN_LOOPS = (text for text in manual.blocks("python") if not re.search("megatron|accelerator", text))
LOOPS = sorted({text for text in OWN_LOOPS if re.search(r"train\((step|batch)\)", text)})


@pytest.mark.parametrize("text", LOOPS, ids=range(len(LOOPS)))
def test_every_training_loop_that_is_shown_resumes_exactly(tmp_path, monkeypatch, text):
    for name in ("calm", "hit"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "calm")
    expected, steps = run_loop(text)
    monkeypatch.chdir(tmp_path / "hit")
    with pytest.raises(Interrupted):
        run_loop(text, stop_after=10)

    weight, left = run_loop(text)

    assert weight == expected and 10 <= left < steps == 20
