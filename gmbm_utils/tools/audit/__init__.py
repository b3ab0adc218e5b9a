"""`audit`: where any model's predictions fail. Nothing here imports PyTorch."""
