"""Named grids for `compare`, as TOML."""
