"""A site's end: its folder, and its answers to orders."""
