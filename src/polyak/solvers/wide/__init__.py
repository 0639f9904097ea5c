"""The solver that eliminates wide categories, whether they are absorbed or have a ridge."""
