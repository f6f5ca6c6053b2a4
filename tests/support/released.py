"""The files that users stored with earlier releases. Each folder is named for its release's commit."""

from pathlib import Path

RELEASED = Path(__file__).parents[1] / "released"
FIRST_RELEASE = RELEASED / "2ed99c4"
