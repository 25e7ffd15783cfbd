"""Results as sentences and tables of text, for the terminal, notebooks, pages and reports."""
