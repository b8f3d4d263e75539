"""Runs Lockstep Lab from a checkout: `python run_lab.py --help`."""

import sys

from lab.cli import run

if __name__ == "__main__":
    sys.exit(run())
