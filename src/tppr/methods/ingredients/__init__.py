"""What several methods are made of. A method holds these; it does not inherit them."""
