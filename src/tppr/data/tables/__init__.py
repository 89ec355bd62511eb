"""Tables that give images their labels, from the file's bytes to labelled rows."""
