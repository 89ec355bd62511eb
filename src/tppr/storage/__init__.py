"""Run folders and model folders."""
