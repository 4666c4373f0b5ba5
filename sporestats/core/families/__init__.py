"""Response distributions: the one abstraction behind the options `family`, `loss` and `link`."""

from sporestats.core.families.base import Family
from sporestats.core.families.builtin import Binomial, Gamma, Gaussian, Huber, Poisson, Relative
from sporestats.core.families.options import FAMILIES, resolve_families

__all__ = [
    "FAMILIES",
    "Binomial",
    "Family",
    "Gamma",
    "Gaussian",
    "Huber",
    "Poisson",
    "Relative",
    "resolve_families",
]
