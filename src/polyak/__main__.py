"""`python -m polyak`."""

from polyak.cli import main

main()
