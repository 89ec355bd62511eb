"""What the operator and the sites both know: keys, documents and messages."""
