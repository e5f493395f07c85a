"""Runs the `sh` and `python` blocks of the manual, each page's in order in a folder of its own.

A comment just above a block changes that: `<!-- test: background -->` leaves it running for the rest
of the page, and any other words are the reason for which it is skipped. Other hosts become
loopback, and `cargo run` becomes the installed command, which saves a build.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:<!-- test: ([^\n]*) -->\n)?```(sh|python)\n(.*?)```", re.DOTALL)
BLOCKS = [
    pytest.param(page, *match.groups(), id=f"{page.relative_to(ROOT)}:{number}")
    for page in PAGES
    for number, match in enumerate(BLOCK.finditer(page.read_text()), 1)
]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each starts with the files that the manual takes for granted."""
    essay = (ROOT / "crates/studies/src/text/built_in.txt").read_text()
    made = {page: tmp_path_factory.mktemp(page.stem) for page in PAGES}
    for folder in made.values():
        (folder / "book.txt").write_text(essay * 4)
        (folder / "other-book.txt").write_text((ROOT / "LICENSE").read_text())
    return made


@pytest.fixture(scope="module")
def background():
    processes = []
    yield processes
    for process in processes:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize(("page", "mode", "language", "code"), BLOCKS)
def test_a_block_runs(page, mode, language, code, folders, background):
    if mode not in (None, "background"):
        pytest.skip(mode)
    code = re.sub(r"\b(0\.0\.0\.0|sender):", "127.0.0.1:", code)
    code = code.replace("cargo run --release -p kvferry --", "kvferry")
    command = [sys.executable, "-c", code] if language == "python" else ["bash", "-euc", code]
    place = {"cwd": folders[page], "env": ENVIRONMENT}
    if mode == "background":
        background.append(subprocess.Popen(command, start_new_session=True, **place))
    else:
        subprocess.run(command, check=True, timeout=3000, **place)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_no_command_hides_in_an_indented_block(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    assert not re.search(r"\n\n {4}\S", prose)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ]
