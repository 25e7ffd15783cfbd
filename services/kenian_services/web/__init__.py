"""The web view and the reports: one description of a result, rendered in several formats."""
