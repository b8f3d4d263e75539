"""Speed, learning and resilience measurements. Run each as `python -m benchmarks.NAME`."""
