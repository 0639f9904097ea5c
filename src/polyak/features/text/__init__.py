"""Prose as features: its words, their vocabulary, and the term that weights them by tf-idf."""
