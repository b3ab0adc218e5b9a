"""What users run on their own images, predictions and models."""
