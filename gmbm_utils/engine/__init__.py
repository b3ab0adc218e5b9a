"""Many runs: datasets, pretrained networks, methods, the one loop, caches and workers."""
