import dataclasses
import json
import os
import pickle
import stat
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import pytest
from scipy import special

import sporestats as ss
from sporestats.core.families import Gaussian
from sporestats.core.procedure import Status
from sporestats.design import Formula
from sporestats.results.equations import LinearResults
from sporestats.results.serialization import mapping, schema
from tests.contract.models import DOSK, every_model, simulate_frame
from tests.saved.helpers import edit_document

DATA = simulate_frame(12).assign(
    t=pd.date_range("2020", periods=12, freq="100D"), k=np.arange(12) % 3
)
FORMAT_1 = Path(__file__).parent / "format1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.spore"


def fit_with_term(term, **names):
    """Return a fit whose predictions need the term."""
    return ss.lasso(Formula(f"y ~ {term}", names), DATA, keep=[term]).fit(alpha=1)


def get_expression(document):
    return document["state"]["specification"]["inputs"][0]["expression"]


def assert_same_fields(actual, expected):
    if dataclasses.is_dataclass(expected):
        assert type(actual) is type(expected)
        for field in dataclasses.fields(expected):
            if field.name != "is_trusted":
                assert_same_fields(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_fields(actual_item, expected_item)
    else:
        np.testing.assert_equal(actual, expected)


@every_model
def test_every_field_survives_save_and_load(case, path):
    data = simulate_frame(30).assign(hours=2.0, shift=0.1, count=[1, 2] * 15)
    options = {"offset": "shift", "exposure": "hours", "freq_weights": "count"}
    res = case.fit_at_penalties(
        "y ~ center(a) + bs(b, df=3) + g + offset(c / 9)", data, family="gamma", **options
    )
    res.summary(diagnostics=True)
    res.save(path)
    state, loaded = res._build_saved_state(), ss.load(path)
    used = state.specification.restrict_to(state.columns, named=state.fit.screened)
    assert_same_fields(loaded._build_state(None), dataclasses.replace(state, specification=used))
    assert loaded.predict(data).equals(res.predict(data))
    assert str(loaded.summary()) == str(res.summary())
    content = path.read_bytes()
    pickle.loads(pickle.dumps(loaded)).save(path)
    assert path.read_bytes() == content


def test_the_schema_has_a_key_for_every_internal_field(path, monkeypatch):
    """A field with a default would otherwise be reset by `load` without an error."""
    encode, record_types = mapping._encode, set()

    def encode_and_compare(source, record_type, /, **values):
        if source is not None:
            fields = getattr(source, "_fields", None) or source.__dataclass_fields__
            keys = set(record_type.__struct_fields__)
            assert keys == set(fields) - {"is_trusted"}, record_type
            record_types.add(record_type)
        return encode(source, record_type, **values)

    monkeypatch.setattr(mapping, "_encode", encode_and_compare)
    fit_with_term("center(a):g").save(path)
    ss.foba("y ~ a + b", DATA).fit().save(path)
    skewed = simulate_frame(90).assign(y=lambda d: np.exp(np.sin(2 * d.a) + d.y / 4))
    DOSK.fit_default("y ~ a + b + c + g", skewed).save(path)
    assert set(schema.Record.__subclasses__()) - record_types == {schema.Array, schema.Family}


@pytest.mark.parametrize("status", Status)
def test_the_status_is_saved(status, path):
    state = fit_with_term("a")._build_state(False)
    state = dataclasses.replace(state, fit=dataclasses.replace(state.fit, status=status))
    LinearResults.from_state(state).save(path)
    assert ss.load(path)._fit.status is status


def test_the_huber_threshold_is_saved(path):
    res = ss.foba("y ~ a + b + g", simulate_frame(), loss="huber").fit()
    res.save(path)
    assert ss.load(path)._fit.family == res._fit.family and res._fit.family.threshold < 1


def test_a_user_defined_family_is_refused(path):
    class Custom(Gaussian):
        pass

    with pytest.raises(ss.SporestatsError, match="user-defined family Custom.*pickle"):
        ss.foba("y ~ a", DATA, family=Custom()).fit().save(path)
    assert not path.exists()


@pytest.mark.parametrize("text", ["null", "nan", "1", "true", "\ud800"])
def test_text_that_resembles_another_type_stays_text(text, path):
    state = fit_with_term("a")._build_state(False)
    statistics = dataclasses.replace(state.report.statistics, event=text, rows=(text, np.inf))
    report = dataclasses.replace(state.report, statistics=statistics)
    LinearResults.from_state(dataclasses.replace(state, report=report)).save(path)
    assert_same_fields(ss.load(path)._statistics, statistics)
    with zipfile.ZipFile(path) as archive:
        json.loads(archive.read("fit.json"), parse_constant=pytest.fail)


@every_model
def test_a_fit_with_skipped_diagnostics_loads(case, path, monkeypatch):
    monkeypatch.setattr("sporestats.diagnostics.budget._SUMMARY_BUDGET_SECONDS", 0.0)
    res = case.fit_default("y ~ a + b + g", DATA)
    res.save(path)
    loaded = ss.load(path)
    assert "Left out to save time" in str(loaded.summary()) == str(res.summary())
    assert loaded.predict(DATA).equals(res.predict(DATA))
    with pytest.raises(ss.SporestatsError, match="training data"):
        _ = loaded.cv_error


def test_a_loaded_fit_has_the_stability_that_was_saved(path):
    res = ss.foba("y ~ a + b", DATA).fit()
    res.save(path)
    count = res._build_state(None).report.stability.resample_count
    assert ss.load(path).stability().equals(res.stability(count))
    assert ss.load(path).plot_stability().axes[0].has_data()
    with pytest.raises(ss.SporestatsError, match=rf"only stability\({count}\)"):
        ss.load(path).stability(count + 2)


NAMESPACE = {
    "numpy": np,
    "log": np.log,
    "cuts": np.array([2.0, 3.0]),
    "rate": 2,
    "some": ["u", "v"],
}


@pytest.mark.parametrize(
    "term",
    [
        "I(-a**2 / rate + k % 2 * np.pi)",
        "numpy.sqrt(b):log(b)",
        "np.where((a > 0) & ~(g == 'u'), np.maximum(a, b), abs(a))",
        "bs(center(b), knots=np.quantile(center(b), [0.5]))",
        "bs(b, knots=cuts)",
        "te(cr(a, df=3), cc(b, df=2), constraints='center')",
        "standardize(a, ddof=1)",
        "poly(a, 2):ns(b, 3)",
        "factor(k):sqrt(b)",
        "C(g, Treatment('v')):C(k, Poly)",
        "C(np.digitize(b, cuts))",
        "C(t.dt.year)",
        "g.isin(some)",
        "I((a > 0).astype(int))",
    ],
)
def test_ordinary_expressions_are_restored(term, path):
    res = fit_with_term(term, **NAMESPACE)
    res.save(path)
    loaded = ss.load(path)
    assert loaded.predict(DATA).equals(res.predict(DATA)) and loaded.formula == res.formula
    loaded.save(path)
    assert ss.load(path).predict(DATA).equals(res.predict(DATA))


class Shift:
    def memorize_chunk(self, x):
        self.minimum = x.min()

    def memorize_finish(self):
        pass

    def transform(self, x):
        return x - self.minimum


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("cube", lambda x: x**3),
        ("special.expit", special.expit),
        ("shift", patsy.stateful_transform(Shift)),
    ],
)
def test_user_functions_are_passed_by_name(name, function, path):
    res = fit_with_term(f"{name}(a)", **{"special": special, name: function})
    res.save(path)
    with pytest.raises(ss.SporestatsError, match=f"functions={{'{name}'"):
        ss.load(path)
    assert ss.load(path, functions={name: function}).predict(DATA[:3]).equals(res.predict(DATA[:3]))


def test_a_dropped_term_needs_no_function(path):
    formula = Formula("y ~ a + own(c)", {"own": np.vectorize(lambda c: 1.0)})
    ss.lasso(formula, DATA).fit(alpha=0.1).save(path)
    assert ss.load(path).selected_variables == ["a"]


def test_what_could_not_be_loaded_is_not_saved(path):
    with pytest.raises(ss.SporestatsError, match="function of your own"):
        fit_with_term("a.apply(lambda v: v + 1)").save(path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=12, tz="Europe/Paris"),
        pd.period_range("2020", periods=12, freq="M"),
        pd.MultiIndex.from_product([["p", "q"], range(6)]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_row_labels_are_restored(index, path):
    res = DOSK.fit_at_penalties("y ~ a + b", DATA.set_axis(index))
    res.save(path)
    assert ss.load(path).selected_rows == res.selected_rows != []


@pytest.mark.parametrize(
    "code",
    [
        "__import__('os').mkdir('ran') or b",
        "open('ran', 'w').write(b)",
        "np.save('ran', b)",
        "b.to_csv('ran')",
        "b.__class__",
        "b.astype('U999999999')",
        "np.ones(10**12) + b",
        "np.log(b, b)",
        "np.add.outer(b, b)",
        "b + [[1], [2]]",
        "b[:, None]",
        "I(b for _ in range(9))",
        "I((lambda: b)())",
        "I(b << 9)",
        "I(f'{b:999999999}')",
        "C(b, open('ran', 'w'))",
        "np.log(*b)",
        "b" + " + b" * 5000,
    ],
    ids=lambda code: code[:24],
)
def test_code_in_a_file_never_runs(code, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    fit_with_term("np.log(b)").save(path)
    edit_document(path, lambda document: get_expression(document).update(code=code))
    with pytest.raises(ss.SporestatsError, match="damaged"):
        ss.load(path)
    assert os.listdir() == [path.name]


@pytest.mark.parametrize("code", ["9**9**9**9 * b", "'x' * 10**12 + b", "'%999999999999d' % 1 + b"])
def test_arithmetic_in_a_file_is_bounded(code, path):
    fit_with_term("np.log(b)").save(path)
    edit_document(path, lambda document: get_expression(document).update(code=code))
    with pytest.raises((ss.SporestatsError, ss.ExtrapolationWarning), match="computed|infinite"):
        ss.load(path).predict(DATA)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.update(format="other"),
        lambda d: d.update(version="1"),
        lambda d: d["state"].pop("layout"),
        lambda d: d["state"].update(kind="kernel"),
        lambda d: d["state"]["specification"]["source"].update(shape=[10**12]),
        lambda d: d["state"]["specification"]["source"].update(dtype="O"),
        lambda d: d["state"]["specification"].update(products={}),
        lambda d: d["state"]["fit"]["predictor"]["monomials"][0][0].__setitem__(2, 10**9),
        lambda d: d["state"]["report"]["stability"].update(variables=["b", "b"]),
        lambda d: get_expression(d).update(states=[]),
        lambda d: get_expression(d).update(states=[{"mean": {"time": ["2020", "dateutil/x"]}}]),
        lambda d: d["state"]["fit"].update(work=0.0),
        lambda d: d["state"]["fit"].update(status="unknown"),
        lambda d: d["state"]["fit"]["family"].update(name="unknown"),
        lambda d: d["state"]["fit"]["family"].update(link="logit"),
        lambda d: d["state"]["fit"]["family"].update(parameters={"threshold": 1.0}),
        lambda d: d["state"]["fit"]["predictor"].update(monomials=[[[0, "exec", 1]]]),
        lambda d: d["state"]["fit"]["predictor"].update(monomials=[[[7, "identity", 1]]]),
        lambda d: d["state"]["specification"].update(offset_inputs=[9]),
        lambda d: d["state"]["report"]["inference"]["term_tests"].update(
            dof={"shape": [10**12, 0], "data": ""}
        ),
        lambda d: get_expression(d).update(from_numpy={"_column_0": ""}),
        lambda d: get_expression(d).update(from_numpy={"center": "load"}),
        lambda d: get_expression(d).update(variables=["absent"]),
    ],
)
def test_an_edited_file_is_refused(change, path):
    fit_with_term("center(b)").save(path)
    edit_document(path, change)
    with pytest.raises(ss.SporestatsError, match="damaged"):
        ss.load(path)


def test_truncated_corrupt_compressed_and_foreign_files_are_refused(path):
    fit_with_term("a").save(path)
    good = path.read_bytes()
    edit_document(path, lambda document: None, zipfile.ZIP_DEFLATED)
    flipped = good[:-300] + bytes([good[-300] ^ 1]) + good[-299:]
    for content in (path.read_bytes(), b"", good[: len(good) // 2], flipped, pickle.dumps(DATA)):
        path.write_bytes(content)
        with pytest.raises(ss.SporestatsError, match="fit.spore' is damaged"):
            ss.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    path.write_bytes((FORMAT_1 / "FoBa.spore").read_bytes())
    edit_document(path, lambda document: document.update(version=3, state=None))
    with pytest.raises(ss.SporestatsError, match="version 3.*Upgrade"):
        ss.load(path)


def test_a_failed_save_preserves_the_old_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space.*fit.spore"):
        ss.load(FORMAT_1 / "FoBa.spore").save(path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_saving_over_a_file_preserves_its_mode(mode, path):
    path.touch()
    path.chmod(mode)
    fit_with_term("a").save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode and ss.load(path).nobs == len(DATA)


def test_a_new_file_has_the_default_mode(path):
    (reference := path.with_name("reference")).touch()
    fit_with_term("a").save(path)
    assert path.stat().st_mode == reference.stat().st_mode


def test_loading_in_threads_preserves_the_warning_filters(path):
    fit_with_term("np.abs(a)").save(path)
    filters, interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            counts = set(pool.map(lambda _: ss.load(path).nobs, range(100)))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == filters and counts == {len(DATA)}
