"""What is minimised: a loss over the rows of a design, plus a penalty."""
