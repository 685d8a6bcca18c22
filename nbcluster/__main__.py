"""`python -m nbcluster` is the `nbcluster` command."""

from nbcluster.cli import main

main()
