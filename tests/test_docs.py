"""The commands and programs in the README and the docs, run on the tiny mBART; and their names against the code."""

import dataclasses
import re
import shlex
import shutil

import pytest
from support import legacy
from support.commands import fairseq, tool
from support.legacy import MBART, ROOT
from support.processes import run

from fairseq_ckpt_upgrade.catalog.published import PUBLISHED
from fairseq_ckpt_upgrade.catalog.rules.index import BUILT_IN
from fairseq_ckpt_upgrade.options import Options

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _execute(source):
    exec(source, {"__name__": "example"})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(sh|python)", page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.pt", "dict.txt"):
        shutil.copy(MBART / name, name)
    for code in ("en_XX", "es_XX"):
        shutil.copy(MBART / "text" / f"valid.en_XX-es_XX.{code}", f"train.spm.{code}")
    shutil.copytree(ROOT / "user_dir_example", "user_dir_example")
    shutil.copytree(legacy.ZOO / "wav2vec2_ctc_0102", "speech")
    shutil.copytree(legacy.DATA / "split" / "megatron_2021", "megatron", ignore=shutil.ignore_patterns("reference.pt"))
    tool("reshard", legacy.DATA / "stored_v1" / "run.pt", "-o", "checkpoints/checkpoint_last.pt", "--world-size", 2)
    flags = [
        *legacy.finetuning(data)[1:],
        "--max-update",
        1,
        "--save-dir",
        "unused",
        "--no-save",
        "--disable-validation",
    ]
    if page.name in ("resuming.md", "bridges.md"):  # they keep the state of a run without smoothing
        del flags[flags.index("--label-smoothing") : flags.index("--label-smoothing") + 2]
    if page.name == "bridges.md":
        flags += ["--criterion", "cross_entropy"]
    values = {"$DATA": [data], "$FLAGS": flags}
    for language, source in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            run(_execute, source, patches=None)
        for line in source.replace("\\\n", " ").splitlines() if language == "sh" else ():
            program, *words = (word for each in shlex.split(line) for word in values.get(each, [each]))
            if program == "fairseq-ckpt-upgrade":
                tool(*words)
            elif program == "fairseq-train":
                assert "Loaded checkpoint" in fairseq(
                    "train", *words, patches=None if "--user-dir" in words else "stock"
                )
            elif program == "make":
                assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
            elif not source.startswith("uv venv"):  # the version matrix takes that block from the README
                assert line in re.sub(r" -q| --python [\d.]+", "", (ROOT / ".ci" / "matrix").read_text())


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
