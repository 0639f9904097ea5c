"""An encoding that grows with a stream: a term, a level, a word or a flag gets a column when it first appears."""
