"""The package layout. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# specs/ stays at the top of the checkout, where people look for it, and is installed inside the package.
setup(
    packages=[*find_packages(include=["lab", "lab.*"]), "lab.shipped_specs"],
    package_dir={"lab.shipped_specs": "specs"},
    package_data={
        "lab": ["py.typed", "*.pyi"],
        "lab.shipped_specs": ["*.json"],
        "lab.compile": ["*.cpp", "*.h"],
        "lab.report": ["*.css", "*.js", "*.html"],
    },
)
