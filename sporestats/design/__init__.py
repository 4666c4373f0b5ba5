"""Formulas, frames and arrays to a `Design`, and its `DesignSpecification` for new rows."""

from sporestats.design.assembly import build_design_from_arrays, build_design_from_formula
from sporestats.design.formula import Formula
from sporestats.design.prepared import Design
from sporestats.design.rows import DesignRequest
from sporestats.design.specification import DesignSpecification, NewRows

__all__ = [
    "Design",
    "DesignRequest",
    "DesignSpecification",
    "Formula",
    "NewRows",
    "build_design_from_arrays",
    "build_design_from_formula",
]
