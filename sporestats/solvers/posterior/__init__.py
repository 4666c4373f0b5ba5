"""The posterior over sets of terms, for equations, credible sets, effects and scaling laws."""
