import numpy as np
import pandas as pd
import pytest

import sporestats as ss
from sporestats.core.terms import Factor, format_label
from tests.methods.stepwise import listing

TRUE_TERMS = {"x1:x2^2", "x3", "x4:x5"}


def sample_cubic(seed, n=200, p=12):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(size=(n, p)), columns=[f"x{j + 1}" for j in range(p)])
    signal = data.eval("2 + 4 * x1 * x2**2 + 2 * x3 - 1.5 * x4 * x5")
    return data.assign(y=signal + rng.normal(0, 0.05, n))


def select_terms(data, **options):
    return set(ss.spore_foba("y ~ .", data, **options).fit().selected_terms)


@pytest.mark.parametrize("seed", range(4))
def test_the_sweep_matches_the_listing_step_for_step(seed):
    data = sample_cubic(seed, n=70, p=6)
    names = list(data.columns)
    steps = listing.run_spore_foba(data[names[:-1]].to_numpy(), data.y.to_numpy(), 3, 0.02)
    labels = [
        format_label([Factor(j, power=t.count(j)) for j in set(t)], names) for _, t, _ in steps
    ]
    history = ss.spore_foba("y ~ .", data).fit(search="sweep", epsilon=0.02).history
    assert history.term.tolist() == labels
    assert history.action.tolist() == [action for action, *_ in steps]
    assert history.rss.tolist() == pytest.approx([rss for *_, rss in steps])
    assert "drop" in set(history.action)


@pytest.mark.parametrize(("n", "p"), [(200, 12), (200, 600), (12_000, 12)])
def test_the_true_terms_are_found(n, p):
    assert select_terms(sample_cubic(1, n, p)) == TRUE_TERMS


@pytest.mark.parametrize(
    "options",
    [{"select": "ebic"}, {"select": "cv1se", "cv": 3}, {"epsilon": 0.1}, {"search": "sweep"}],
)
def test_other_rules_predict_to_the_noise(options):
    res, new = ss.spore_foba("y ~ .", sample_cubic(0, p=6)).fit(**options), sample_cubic(1, p=6)
    assert (res.predict(new) - new.y).std() < 0.065


@pytest.mark.parametrize(("select", "tolerance"), [("ebic", 1e-6), ("evidence", 0.2)])
def test_history_replays_to_the_selection(select, tolerance):
    res, active = ss.spore_foba("y ~ .", sample_cubic(2)).fit(select=select), set()
    for step in res.history.itertuples():
        assert (step.term in active) == (step.action == "drop")
        active ^= {step.term}
    assert active == set(res.selected_terms)
    assert res.history.rss.iloc[-1] == pytest.approx(res.ssr, rel=tolerance)


@pytest.mark.parametrize(
    ("p", "expression", "expected"),
    [(300, "x0 * x1", {"x0:x1"}), (20, "x0 * x1 * x2", {"x0:x1:x2"})],
)
def test_a_product_needs_no_main_effects(p, expression, expected):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(300, p))).add_prefix("x")
    assert select_terms(data.assign(y=data.eval(expression) + rng.normal(0, 0.5, 300))) == expected


@pytest.mark.parametrize("power", [2, 3])
def test_a_column_far_from_zero(power):
    t = np.arange(1990.0, 2021)
    assert ss.spore_foba("y ~ t", {"t": t, "y": (t - 2005) ** power}).fit().rsquared > 0.9999


@pytest.mark.parametrize("model", [ss.FoBa, ss.SporeFoBa])
def test_noise_selects_no_terms(model):
    draws = (np.random.default_rng(seed).normal(size=(80, 16)) for seed in range(40))
    assert sum(bool(model(z[:, 0], z[:, 1:]).fit().selected_terms) for z in draws) <= 4


def test_order_and_units_do_not_matter():
    data = ss.load_runtimes()[:100]
    other = (data * 10.0 ** np.random.default_rng(0).integers(-6, 7, 34)).iloc[::-1, ::-1]
    first, second = (
        ss.spore_foba("seconds ~ .", d, loss="relative", transforms=["sqrt", "reciprocal"]).fit()
        for d in (data, other)
    )
    expected = (first.fittedvalues / data.seconds).to_numpy()
    assert (second.fittedvalues / other.seconds).sort_index().to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize("model", [ss.foba, ss.spore_foba])
@pytest.mark.parametrize("loss", ["squared", "relative"])
def test_integer_weights_are_repeated_rows(model, loss):
    data, weights = sample_cubic(3, n=50, p=6), np.random.default_rng(0).integers(1, 4, 50)
    weighted = model("y ~ .", data, weights=weights, loss=loss).fit(epsilon=0.03)
    repeated = model("y ~ .", data.loc[data.index.repeat(weights)], loss=loss).fit(epsilon=0.03)
    pd.testing.assert_series_equal(weighted.params, repeated.params, rtol=1e-5)


def test_transforms_and_levels_enter_products():
    rng = np.random.default_rng(0)
    n, machines = np.exp(rng.uniform(2, 9, 200)), rng.integers(1, 9, 200)
    data = pd.DataFrame(
        {
            "n": n,
            "size": rng.uniform(1e3, 1e4, 200),
            "machines": machines,
            "codec": rng.choice(["gzip", "lzma", "zstd"], 200),
        }
    )
    seconds = 50 + n * np.log(n) + data["size"] * (1 / machines + 2 * (data.codec == "lzma"))
    data["y"] = seconds * rng.gamma(2500, 1 / 2500, 200)
    selected = select_terms(data, loss="relative", transforms="auto")
    assert selected == {"n:log(n)", "size:1/machines", "size:codec[T.lzma]"}


def test_replicates_are_no_new_evidence():
    data = sample_cubic(4, n=80).assign(
        y=lambda d: d.y + np.random.default_rng(9).normal(0, 0.1, 80)
    )
    repeated = pd.concat([data] * 5, ignore_index=True)
    repeated["y"] += np.random.default_rng(0).normal(0, 0.002, 400)
    assert select_terms(repeated) == select_terms(data)


def test_the_simpler_of_equal_terms_is_kept():
    assert select_terms(sample_cubic(5).eval("slots = x4 * x5")) == {"x1:x2^2", "x3", "slots"}


@pytest.mark.parametrize("loss", ["squared", "relative"])
@pytest.mark.parametrize("seed", range(3))
def test_an_outlier_adds_no_term_and_is_named(loss, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.lognormal(size=(150, 8))).add_prefix("x")
    mean = 5 + 2 * data.x0
    data["y"] = mean + rng.normal(0, 0.03, 150) * (mean if loss == "relative" else 10)
    data.loc[row := data.x3.idxmax(), "y"] *= 10
    res = ss.spore_foba("y ~ .", data, loss=loss).fit()
    assert res.selected_terms == ["x0"]
    assert list(res._fit.outliers) == [row]


@pytest.mark.parametrize("link", ["identity", "log"])
def test_a_response_over_many_orders_of_magnitude(link):
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 1.5, (900, 8))
    y = x[:, 0] ** 1.5 * x[:, 1] * rng.lognormal(0, 0.7, 900)
    res = ss.SporeFoBa(y[:300], x[:300], loss="relative", link=link, transforms="auto").fit()
    errors = np.log(np.asarray(res.predict(x[300:])) / y[300:])
    assert np.abs(errors).mean() < 0.5 * np.abs(np.log(y[:300].mean() / y[300:])).mean()


def test_measured_run_times_are_predicted_by_a_short_equation():
    runs = ss.load_runtimes()
    res = ss.spore_foba("seconds ~ .", runs[-120:], loss="relative", transforms="auto").fit()
    assert (res.predict(runs[:-120]) / runs.seconds[:-120] - 1).abs().mean() < 0.03
    assert len(res.selected_terms) <= 15


@pytest.mark.parametrize("model", [ss.FoBa, ss.SporeFoBa])
@pytest.mark.parametrize("loss", ["squared", "relative"])
@pytest.mark.parametrize("select", ["bic", "cv"])
def test_tiny_and_constant_data(model, loss, select):
    x = np.random.default_rng(0).uniform(1, 2, (5, 4))
    assert model(x[:2, 0], x[:2, 1:], loss=loss).fit(select=select).df_resid > 0
    res = model(3 * x[:, 0], x, loss=loss).fit(select=select)
    assert res.selected_terms == ["x1"]
    res = model(np.full(5, 7.0), x, loss=loss).fit(select=select)
    assert not res.selected_terms
    assert np.asarray(res.predict(x + 9)) == pytest.approx(7)


@pytest.mark.parametrize("model", [ss.FoBa, ss.SporeFoBa])
def test_more_columns_than_rows_select_only_the_true_terms(model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 200))
    assert model(rng.normal(3 * x[:, 0] - 2 * x[:, 1]), x).fit().selected_terms == ["x1", "x2"]


def test_keep_max_terms_and_no_intercept():
    res = ss.spore_foba("y ~ . - 1", sample_cubic(0), keep=["x9"]).fit(max_terms=2)
    assert "x9" in res.selected_terms
    assert len(res.params) == 3 and "Intercept" not in res.params


def test_a_high_degree_finds_the_same_terms_and_a_sweep_refuses_it():
    model = ss.spore_foba("y ~ .", sample_cubic(0), degree=20)
    assert set(model.fit().selected_terms) == TRUE_TERMS
    with pytest.raises(ss.LimitError, match="search='best'"):
        model.fit(search="sweep", epsilon=0.1)


@pytest.mark.parametrize(
    "options",
    [{"degree": 0}, {"degree": 99}, {"loss": "l1"}, {"link": "logit"}, {"transforms": ["exp"]}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ss.SporestatsError, match=next(iter(options))):
        ss.spore_foba("y ~ .", sample_cubic(0), **options)


def test_a_limit_on_terms_keeps_the_best_few():
    runs = ss.load_runtimes()
    for seed in range(3):
        train = runs.sample(120, random_state=seed)
        res = ss.spore_foba("seconds ~ .", train, loss="relative").fit(max_terms=5)
        assert len(res.selected_terms) == 5
        assert (res.predict(runs) / runs.seconds - 1).abs().mean() < 0.04


def test_one_row_off_an_exact_fit_overflows_nothing():
    res = ss.spore_foba("y ~ x", {"y": [0.0] * 11 + [-1.0], "x": [0.0] * 12}).fit()
    assert not res.selected_terms


def test_long_tails_under_relative_loss_are_discounted():
    errors = []
    for rng in map(np.random.default_rng, range(12)):
        x = rng.uniform(size=(200, 1))
        y = (1 + 2 * x[:, 0]) * np.exp(0.02 * rng.laplace(size=200) * rng.exponential(size=200))
        fits = (m(y, x, loss="relative", link="identity").fit() for m in (ss.SporeFoBa, ss.FoBa))
        errors.append([np.abs(res.predict(x) / (1 + 2 * x[:, 0]) - 1).mean() for res in fits])
    discounted, plain = np.mean(errors, axis=0)
    assert discounted < 0.8 * plain


def test_weak_terms_are_shrunk_under_relative_loss_and_kept_ones_are_not():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(-1, 1, 200)})
    data["y"] = np.exp(0.1 * data.x + rng.uniform(-0.2, 0.2, 200))
    options = {"loss": "relative", "link": "log"}
    plain = ss.spore_foba("y ~ x", data, **options).fit(select="ebic")
    shrunk = ss.spore_foba("y ~ x", data, **options).fit().params["x"]
    assert 0.9 < shrunk / plain.params["x"] < 0.99
    kept = ss.spore_foba("y ~ x", data, keep=["x"], **options).fit().params["x"]
    assert kept == pytest.approx(plain.params["x"])


def test_pure_noise_under_relative_loss_gives_a_constant():
    rng = np.random.default_rng(0)
    y = rng.gamma(25, 1 / 25, 100)
    fit = ss.SporeFoBa(y, rng.uniform(1, 2, (100, 4)), loss="relative").fit()
    assert fit.params.to_dict() == pytest.approx({"Intercept": y.mean()}, rel=0.02)
    assert "No variable was selected" in str(fit.summary())
