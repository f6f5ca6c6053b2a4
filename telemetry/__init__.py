"""The round record, and the spans that are built from it.

The engine reports each step once (`records`), over a socket to its replica (`channel`). There `tracing` turns
each request's records into spans, and `export` writes them out. `analysis` reads them back.
"""
