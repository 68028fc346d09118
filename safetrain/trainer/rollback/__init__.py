"""Going back to an earlier state after a divergence."""
