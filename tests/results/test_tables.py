"""Edits to a summary's tables appear in each of its outputs."""

import copy
import pickle

import pytest
from statsmodels.iolib.table import Cell, SimpleTable

from sporestats.core.tables import Summary, Table

pytestmark = pytest.mark.parametrize("output", ["as_text", "as_html", "as_latex", "as_csv"])


@pytest.fixture
def summary():
    facts = Table.from_facts({"Model": "linear"}, {"Rows": "60"})
    coefficients = Table([["speed", "1.50"], ["mass", "2.50"]], ["", "coef"], "lr")
    return Summary("Original", [facts, coefficients], "y = 1 + x", ["A note."])


@pytest.mark.parametrize(
    ("edit", "removed"),
    [
        (lambda s: setattr(s.tables[1][1][0], "data", "edited"), "speed"),
        (lambda s: setattr(s.tables[1][0][1], "data", "edited"), "coef"),
        (lambda s: setattr(s.tables[0][0][1], "data", "edited"), "linear"),
        (lambda s: s.tables[1][2].__setitem__(1, Cell("edited")), "2.50"),
        (lambda s: s.tables[1].__setitem__(2, ["edited", 2.507]), "mass"),
        (lambda s: setattr(s.tables[0], "title", "edited"), "Original"),
        (lambda s: setattr(s, "title", "edited"), "Original"),
        (lambda s: setattr(s.tables[1], "title", "edited"), None),
        (lambda s: s.tables[1].insert(1, ["edited"]), None),
        (lambda s: s.tables[0].append(["a", "b", "c", "d", "edited"]), None),
        (lambda s: s.tables[1].insert_header_row(0, ["", "edited"]), None),
        (lambda s: s.tables[1].insert_stubs(0, ["edited", "second"]), None),
        (lambda s: s.tables[1].extend_right(SimpleTable([[1], [2]], ["edited"])), None),
        (lambda s: s.tables.append(SimpleTable([["edited"]])), None),
        (lambda s: s.add_extra_txt(["edited"]), None),
    ],
)
def test_an_edit_appears_in_the_output(edit, removed, summary, output):
    before = getattr(summary, output)()
    edit(summary)
    for version in summary, copy.deepcopy(summary), pickle.loads(pickle.dumps(summary)):
        after = getattr(version, output)()
        assert after.count("edited") == 1
        for text in "speed", "mass", "coef", "linear", "2.50", "Original":
            assert text in before and (text in after) == (text != removed)


@pytest.mark.parametrize(
    ("delete", "removed"),
    [
        (lambda s: s.tables[1].pop(1), {"speed"}),
        (lambda s: s.tables[1].pop(0), {"coef"}),
        (lambda s: [row.pop() for row in s.tables[1]], {"coef"}),
        (lambda s: s.tables[1].clear(), {"speed", "mass", "coef"}),
        (lambda s: s.tables.pop(0), {"linear"}),
    ],
)
def test_a_deletion_appears_in_the_output(delete, removed, summary, output):
    delete(summary)
    text = getattr(summary, output)()
    assert {name for name in ("speed", "mass", "coef", "linear") if name not in text} == removed


def test_edited_text_is_escaped(summary, output):
    summary.tables[1].title = summary.tables[1][1][0].data = "=<b>_\t"
    expected = {
        "as_text": r"=<b>_\t",
        "as_html": "=&lt;b&gt;_",
        "as_latex": r"=\textless{}b\textgreater{}\_",
        "as_csv": "'=<b>_",
    }
    assert getattr(summary, output)().count(expected[output]) == 2
