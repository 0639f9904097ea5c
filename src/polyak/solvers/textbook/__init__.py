"""SGD and its relatives, exactly as published. `settings` has their updates, and `stochastic` runs one."""
