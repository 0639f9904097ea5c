"""A fitted model: its predictions, scores, summary, plots and file."""
