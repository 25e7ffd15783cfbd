"""The structured estimator: each sample's curvature is a small matrix, probed separately."""
