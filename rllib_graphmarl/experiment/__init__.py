"""Training runs: their settings, directories, evaluation and reports."""
