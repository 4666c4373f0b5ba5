import re
import runpy
import sys
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text("utf-8")


def test_the_example_prints_what_the_readme_shows(capsys):
    code, shown = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", README, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out.split() == shown.split()


def test_the_main_job_predicts_unseen_runs_within_seven_percent(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["sporestats"])
    monkeypatch.delitem(sys.modules, "sporestats.__main__", raising=False)
    runpy.run_module("sporestats", run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"other 1080 runs: ([\d.]+)%", printed)[1]) < 7
    assert int(re.search(r"Terms kept: +(\d+)", printed)[1]) <= 6
    assert "seconds = " in printed
