"""The options that select each built-in family, and a family that a user might define."""

import numpy as np

from sporestats.core.families import Family


class InverseGaussian(Family):
    name = "inverse Gaussian"
    links = ("log",)
    response_bounds = (0.0, np.inf)

    def compute_deviance(self, y, mean):
        return (y - mean) ** 2 / (y * mean**2)

    def compute_variance(self, mean):
        return mean**3


BUILTIN_OPTIONS = {
    "gaussian": {},
    "binomial": {"family": "binomial"},
    "poisson": {"family": "poisson"},
    "gamma": {"family": "gamma"},
    "relative": {"loss": "relative"},
    "huber": {"loss": "huber"},
}
OPTIONS = BUILTIN_OPTIONS | {"inverse_gaussian": {"family": InverseGaussian()}}
