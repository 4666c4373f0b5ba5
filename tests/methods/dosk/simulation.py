"""Simulated tables for the tests of DOSK."""

import numpy as np
import pandas as pd
from scipy.special import expit

PENALTIES = {"row_penalty": 0.002, "variable_penalty": 0.02, "ridge_penalty": 0.002}


def evaluate_wave(x):
    return 3 * np.sin(2 * x[:, 0]) + x[:, 1] ** 2


def make_table(row_count=100, column_count=5, seed=0, noise=0.3, truth=evaluate_wave):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (row_count, column_count))
    frame = pd.DataFrame(x, index=np.arange(row_count) + 1000).add_prefix("x")
    return frame.assign(y=truth(x) + noise * rng.normal(size=row_count))


def draw_response(name, linear, rng):
    """Draw from the family of that name, at the linear predictor `linear`."""
    size, mean = len(linear), np.exp(linear)
    samplers = {
        "gaussian": lambda: linear + 0.3 * rng.normal(size=size),
        "huber": lambda: linear + 0.3 * rng.standard_t(2, size),
        "binomial": lambda: rng.random(size) < expit(linear),
        "poisson": lambda: rng.poisson(mean),
        "gamma": lambda: rng.gamma(20, mean / 20),
        "relative": lambda: rng.gamma(20, mean / 20),
        "inverse_gaussian": lambda: rng.wald(mean, 200),
    }
    return 1.0 * samplers[name]()


def compute_test_error(results):
    new = make_table(500, seed=99, noise=0)
    return np.sqrt(np.mean((results.predict(new) - new.y) ** 2))
