"""Ways to minimise the objective, and the monitor that stops and records them."""
