"""FoBa and SPORE-FoBa: one procedure over three search algorithms."""
