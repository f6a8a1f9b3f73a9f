"""The manual's examples run as they stand, and print what the manual shows."""

import os
import re
import shlex
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from matplotlib import pyplot
from PIL import Image

import jbayes as jb
from jbayes.cli import COMMANDS as NAMES
from jbayes.cli import build_app
from jbayes.support.addresses import SCHEMES
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
COMMANDS = typer.main.get_command(build_app(NAMES)).commands
# More samples would only take longer.
MOST_SAMPLES = 10_000
# Nearly each of their examples compiles.
SLOW_PAGES = ("jax.md", "errors.md", "choosing.md", *(page.name for page in GUIDES))
# A block of Python or of commands, and the block of text right after it that shows its output.
EXAMPLE = re.compile(r"^```(python|console)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
FRACTION = re.compile(r"(\d+\.\d+(?:e[+-]\d+)?)")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    wanted = [text for language, text in found if language in languages]
    assert not re.search(rf"\b({'|'.join(SCHEMES)})://", "".join(wanted)), f"{page.name} would call the cloud"
    return wanted


def shell_lines(page, program):
    text = "".join(blocks(page, "", "sh")).replace("\\\n", " ")
    return [line for line in text.splitlines() if line.startswith(f"{program} ")]


@pytest.fixture(scope="module")
def user_files(tmp_path_factory):
    """The files that the examples take a user to have."""
    folder = tmp_path_factory.mktemp("user")
    shutil.copytree(ROOT / "configs", folder / "configs")
    names, y = ["lightness", "red", "nir", "blue", *(f"band{index}" for index in range(8))], np.arange(200) % 2
    rows = pd.DataFrame(np.random.default_rng(0).normal(4 + 3 * y, size=(12, 200)).T, columns=names)
    labelled = rows.assign(species=np.array(["salmon", "sea bass"])[y])
    for name in ("train.csv", "test.csv"):
        labelled.to_csv(folder / name, index=False)
    rows.assign(id=range(200)).to_parquet(folder / "new.parquet")
    rows.assign(cover=y).to_parquet(folder / "bands.parquet")
    jb.save(jb.fit(labelled, "species", "lda"), folder / "model.jbayes")
    jb.save(jb.fit(labelled, "species", "lda", features=["lightness"]), folder / "fitted.jbayes")
    return folder


def run_example(cli, line):
    name, *arguments = shlex.split(line, comments=True)[1:]
    if re.search(r"\b(MODEL|DATA|CONFIG|FOLDER)\b|--scheduler|--device[ =](gpu|cuda)", line):
        # A synopsis, or a command for hardware that a test cannot count on: its options must exist.
        known = {option for each in COMMANDS[name].params for option in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", line)) <= known, line
        return
    if "-n" in arguments:
        at = arguments.index("-n") + 1
        arguments[at] = min(float(arguments[at]), MOST_SAMPLES)
    output = Path(arguments[arguments.index("-o") + 1]) if "-o" in arguments else None
    if output and output.is_file():
        output.unlink()
    assert cli(name, *arguments).out, line
    assert output is None or output.exists(), line


@pytest.mark.parametrize("page", [page for page in PAGES if shell_lines(page, "jbayes")], ids=lambda page: page.name)
def test_shell_examples(page, cli, user_files):
    # The README must work in an empty folder.
    if page.name != "README.md":
        shutil.copytree(user_files, ".", dirs_exist_ok=True)
    for line in shell_lines(page, "jbayes"):
        run_example(cli, line)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example_that_runs(command, cli, user_files):
    shutil.copytree(user_files, ".", dirs_exist_ok=True)
    shown = cli(*command.split(), "--help").out
    example = re.search(rf"Example: (jbayes {command}.*?)\n\n", shown, re.DOTALL)
    assert example, shown
    run_example(cli, " ".join(example[1].split()))


def test_ci_runs_the_make_commands_of_the_readme():
    commands = {line.partition("#")[0].strip() for line in shell_lines(PAGES[0], "make")}
    assert commands
    assert commands <= set(re.findall(r"make \w+", (ROOT / ".ci/run").read_text()))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_python_examples(page, cli, capsys):
    Path("configs").symlink_to(ROOT / "configs")
    pyplot.switch_backend("agg")
    names, refreshing = {}, "REFRESH_DOCS" in os.environ

    def run(example):
        language, code, shown = example.groups()
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif page in GUIDES:
            for line in code.splitlines():
                run_example(cli, line.removeprefix("$ "))
        printed = capsys.readouterr().out
        if shown is None:
            assert not (printed and page in GUIDES), f"the guide does not show this output:\n{printed}"
            return example[0]
        assert refreshing or alike(printed, shown), f"it prints\n{printed}but the page shows\n{shown}"
        return f"```{language}\n{code}```\n\n```text\n{printed}```\n"

    text = EXAMPLE.sub(run, page.read_text(encoding="utf-8"))
    pyplot.close("all")
    pictures = re.findall(r"\]\(([\w-]+\.png)\)", text) if page in GUIDES else []
    if page in GUIDES:
        assert pictures
        assert sorted(pictures) == sorted(map(str, Path().glob("*.png")))
    if refreshing:
        page.write_text(text, encoding="utf-8")
        for name in pictures:
            Image.open(name).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(
                page.parent / name, optimize=True
            )


def alike(printed, shown):
    """The same words, but for 1 in the last digit of a fraction, which rounding can move on another processor."""
    ours, theirs = (FRACTION.split(" ".join(text.split())) for text in (printed, shown))
    return ours[::2] == theirs[::2] and all(
        abs(got - wanted).scaleb(-wanted.as_tuple().exponent) <= 1
        for got, wanted in zip(map(Decimal, ours[1::2]), map(Decimal, theirs[1::2]), strict=True)
    )


def test_output_may_differ_only_by_rounding():
    shown = "3 cost 0.50 and 1.00e-12"
    assert alike("3  cost 0.49 and 9.99e-13\n", shown)
    for old, new in [("3", "4"), ("cost", "risk"), ("0.50", "0.52"), ("e-12", "e-11"), (" and 1.00e-12", "")]:
        assert not alike(shown.replace(old, new), shown)


def test_toml_examples(tmp_path):
    for name, block in zip(("model", "policy"), blocks(ROOT / "docs/model-files.md", "toml"), strict=True):
        (tmp_path / f"{name}.toml").write_text(block)
    model = jb.load(tmp_path / "model.toml").replace(**jb.load_policy(tmp_path / "policy.toml"))
    assert jb.score(model, {"income": [70, 0], "housing": ["own", "rent"]}).action.tolist() == ["approve", "decline"]


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)", page.read_text(encoding="utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[\w/-]+\.md)", PAGES[0].read_text(encoding="utf-8")))
    assert linked >= {page.relative_to(ROOT).as_posix() for page in PAGES[1:] if page.parent.name != "reference"}
