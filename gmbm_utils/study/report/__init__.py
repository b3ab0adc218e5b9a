"""From results to tables, figures and verdicts. Nothing here trains."""
