"""The operator's end: its folder, and the asking and adding of replies."""
