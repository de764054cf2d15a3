"""`python -m nodesmith`."""

from nodesmith.cli.main import main

main()
