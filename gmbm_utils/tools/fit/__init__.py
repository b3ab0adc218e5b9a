"""`fit`: train a debiased classifier, and score it beside ordinary training."""
