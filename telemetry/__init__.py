"""The round record, and the spans that are built from it."""
