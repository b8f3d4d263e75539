"""Shows results as pages, figures and tables."""
