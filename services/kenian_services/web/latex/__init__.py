"""Render a page as LaTeX for one- and two-column documents, with users' text escaped."""
