import pytest

from sporestats.__main__ import main


def test_the_demo_refuses_arguments(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["sporestats", "runs.csv"])
    with pytest.raises(SystemExit, match="2"):
        main()
    output = capsys.readouterr()
    assert not output.out and "takes no arguments" in output.err
