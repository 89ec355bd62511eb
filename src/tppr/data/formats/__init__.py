"""One module for each layout. Its `read` lists a `Source`, or returns None if it does not apply."""
