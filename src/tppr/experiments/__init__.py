"""Simulated federations: one run, or a grid of them."""
