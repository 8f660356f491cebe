"""The commands and programs in the README and the docs, run on the tiny mBART; and their names against the code."""

import dataclasses
import re
import shlex
import shutil
import subprocess

import pytest
from support import legacy, manual, scripts
from support.commands import fairseq, tool
from support.legacy import ROOT
from support.processes import run
from support.serving import Server

from fairseq_ckpt_upgrade.catalog.published import PUBLISHED
from fairseq_ckpt_upgrade.catalog.rules.index import BUILT_IN
from fairseq_ckpt_upgrade.commands.main import COMMANDS
from fairseq_ckpt_upgrade.options import Options

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

ELSEWHERE = {("README.md", "text"), ("README.md", "sh"), ("forks.md", "py"), ("architecture.md", ""), ("parts.md", "")}


def _execute(source):
    exec(source, {"__name__": "example"})


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    return manual.furnish(tmp_path_factory.mktemp("manual"))


def _blocks(page):
    return re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)


def _run_line(line, values):
    program, *words = (word for each in shlex.split(line) for word in values.get(each, [each]))
    if program == "fairseq-ckpt-upgrade" and words != ["doctor"]:
        tool(*words)
    elif program == "fairseq-train":
        assert "Loaded checkpoint" in fairseq("train", *words, patches=None if "--user-dir" in words else "stock")
    elif program in ("FAIRSEQ_CKPT_UPGRADE=1", "fairseq-ckpt-upgrade"):
        subprocess.run(line, shell=True, check=True)
    elif program == "make":
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
    else:  # it installs, so the version matrix runs it
        assert line in re.sub(r" -q| --python [\d.]+", "", (ROOT / ".ci" / "matrix").read_text())


def _assert_prints(session):
    """A `…` stands for any text, or for any lines."""
    command, _, shown = session.partition("\n")
    prompt, program, *words = shlex.split(command)
    assert (prompt, program) == ("$", "fairseq-ckpt-upgrade")
    printed = tool(*words, status=2 if shown.startswith(f"{program}: ") else 0)
    if not re.fullmatch(".*".join(map(re.escape, shown.replace("…\n", "…").split("…"))), printed, re.DOTALL):
        pytest.fail(f"{command} printed:\n{printed}")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if _blocks(page)], ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, furnished, data, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "manual"))
    flags = [*legacy.finetuning(data)[1:], "--max-update", 1, "--no-save", "--disable-validation"]
    if page.name in ("resuming.md", "bridges.md"):  # they keep the state of a run without smoothing
        del flags[flags.index("--label-smoothing") : flags.index("--label-smoothing") + 2]
    if page.name == "bridges.md":
        flags += ["--criterion", "cross_entropy"]
    request.addfinalizer((server := Server()).stop)
    link = server.offer("/mbart.cc25.v2.tar.gz", (furnished / "mbart.cc25.v2.tar.gz").read_bytes())
    values = {"$DATA": [data], "$FLAGS": [*flags, "--save-dir", "unused"], "$LINK": [link]}
    for language, source in _blocks(page):
        if language == "python":
            run(_execute, source, patches=None)
        elif language == "console":
            _assert_prints(source)
        elif source.startswith("source recipes/"):
            assert "finetune from" in scripts.bash(source.replace("scratch/", f"{tmp_path}/"), cwd=ROOT)
        elif language == "sh" and not source.startswith("uv venv"):  # the version matrix takes that block as it is
            for line in source.replace("\\\n", " ").splitlines():
                _run_line(line, values)
        else:  # the demo's output, the example's family and the diagrams have tests of their own, or need none
            assert (page.name, language) in ELSEWHERE


def test_the_table_of_options_is_the_parsers():
    rows = re.findall(r"^\| (`--.*) \| (`[a-z]+`, .*) \|$", (ROOT / "docs" / "commands.md").read_text(), re.MULTILINE)
    helps = {name: tool(name, "--help").split() for name in COMMANDS}
    assert len(rows) == 7
    for options, commands in rows:
        for option in re.findall("`(--[a-z-]+)`", options):
            assert [name for name in COMMANDS if option in helps[name]] == re.findall(r"\w+", commands), option


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = path or page.name
        assert (page.parent / path).exists()
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_option_rule_and_family_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [f"--upgrade-{option.name}" for option in dataclasses.fields(Options) if option.metadata]
    names += list(BUILT_IN) + [family.name for family in PUBLISHED]
    assert [name for name in names if f"`{name.replace('_', '-')}" not in text] == []


def test_our_quoted_messages_are_in_the_code():
    code = "".join(path.read_text() for path in (ROOT / "fairseq_ckpt_upgrade").rglob("*.py"))
    code = re.sub(r'"\s*\n\s*f?"', "", code)
    rows = (ROOT / "docs" / "errors.md").read_text().partition("## From us")[2].splitlines()
    quoted = [text for row in rows if row.startswith("| `") for text in re.findall("`(.*?)`", row.split(" | ")[0])]
    assert len(quoted) > 20
    assert [text for text in quoted if text not in code] == []
