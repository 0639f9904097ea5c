"""Ways to minimise the objective, and the plan that chooses among them."""
