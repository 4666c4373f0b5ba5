"""How far to trust a fit: written once, against `Procedure`, for every model."""
