"""Metrics, statistics, graphs and reports. Everything here is computed from run folders alone."""
