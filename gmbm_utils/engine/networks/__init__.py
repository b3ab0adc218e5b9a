"""Pretrained networks, their embeddings, and the way from a dataset to a batch."""
