"""Reports on training runs: cost estimates and cluster checks beforehand, scores and comparisons afterwards."""
