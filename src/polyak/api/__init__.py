"""From data and options to a model: pose the problem, choose its penalty, solve it, and say what was found."""
