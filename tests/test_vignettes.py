import re

import pytest

from vignettes.render import SCRIPTS, VIGNETTE_DIRECTORY, render


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_vignette_runs_and_its_page_shows_its_current_code(script, tmp_path, monkeypatch):
    monkeypatch.setenv("SPORESTATS_REDUCED", "1")
    monkeypatch.chdir(tmp_path)
    page = render(script, tmp_path).read_text("utf-8")
    assert "```text" in page and list((tmp_path / "figures").glob("*.png"))
    kept = script.with_suffix(".md").read_text("utf-8")
    output = re.compile(r"```text\n.*?\n```\n\n", re.DOTALL)
    assert output.sub("", page) == output.sub("", kept)


@pytest.mark.parametrize(
    "page",
    [*sorted(VIGNETTE_DIRECTORY.glob("*.md")), VIGNETTE_DIRECTORY.parent / "README.md"],
    ids=lambda page: page.name,
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
