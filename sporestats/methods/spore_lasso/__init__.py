"""SPORE-LASSO: a linear screen, a polynomial expansion and an adaptive lasso."""
