"""Error bars: sums over the rows, the covariance that follows from them, and the intervals that it supports."""
