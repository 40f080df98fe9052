"""Judges a model on live traffic: in shadow, on canaries, and after promotion."""
