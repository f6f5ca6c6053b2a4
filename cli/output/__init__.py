"""Printing to a terminal, and writing HTML pages."""
