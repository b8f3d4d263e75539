"""Checks for any algorithm, a user's own included. Each raises AssertionError with what it found."""

from lab.testing.isolation import check_isolation
from lab.testing.probes import check_probes
from lab.testing.units import check_units

__all__ = ["check_isolation", "check_probes", "check_units"]
