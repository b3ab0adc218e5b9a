"""What users call. Each reads its input, runs the layers below and writes its output."""
