"""The web app. It keeps what a user has dropped in, and calls the library for all else."""
