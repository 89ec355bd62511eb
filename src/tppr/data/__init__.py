"""Image sources, decoding, augmentation, and the splits into tasks and sites."""
