"""Runs the command as `python -m unite`, where the package is installed."""

from unite.cli.main import main

if __name__ == "__main__":
    main(prog_name="unite")
