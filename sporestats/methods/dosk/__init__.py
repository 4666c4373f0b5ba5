"""Double-sparsity kernel regression: marginal likelihood, penalised objective and sketches."""
