"""The plain data of a result without its training rows."""

from dataclasses import dataclass

from sporestats.core.layout import Layout
from sporestats.core.procedure import Fit
from sporestats.design import DesignSpecification
from sporestats.diagnostics.training import Report


@dataclass(frozen=True, eq=False)
class State:
    """What a summary shows and a file holds. `kind` is the `Results.kind` of its class."""

    kind: str
    title: str
    fit: Fit
    layout: Layout
    specification: DesignSpecification
    report: Report

    @property
    def columns(self) -> list[int]:
        """The design columns that predictions and their intervals read."""
        validation = self.report.cross_validation
        parts = [spread.columns for spread in validation.spreads] if validation else []
        return sorted({j for part in [self.fit.predictor.columns, *parts] for j in part.tolist()})
