"""The prompted ViT, the heads on it, and label-text embeddings."""
