"""Linear restrictions on named parameters, in patsy's and statsmodels' notation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from patsy import DesignInfo, PatsyError

from sporestats.core.arrays import Floats
from sporestats.core.errors import OptionError, format_list


def parse_restrictions(r_matrix: Any, names: Sequence[str]) -> tuple[Floats, Floats]:
    """Return R and q of `R b = q`, from text, a matrix, a pair or a dict."""
    try:
        restrictions = DesignInfo(list(names)).linear_constraint(r_matrix)
    except (PatsyError, ValueError, TypeError) as error:
        raise OptionError(
            f"r_matrix is not a linear restriction on {format_list(names)}: {error}"
        ) from None
    matrix, constants = restrictions.coefs, restrictions.constants[:, 0]
    if not (
        matrix.any(axis=1).all() and np.isfinite(matrix).all() and np.isfinite(constants).all()
    ):
        raise OptionError("Each row of r_matrix must be finite, and involve a parameter.")
    return matrix, constants
