"""Flower's processes as the network. No other package imports Flower."""
