"""The package layout. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# specs/ and docs/ stay at the top of the checkout, where people look for them, and are installed inside the package.
setup(
    packages=[*find_packages(include=["lab", "lab.*"]), "lab.shipped_specs", "lab.manual"],
    package_dir={"lab.shipped_specs": "specs", "lab.manual": "docs"},
    package_data={
        "lab": ["py.typed", "*.pyi"],
        "lab.shipped_specs": ["*.json"],
        "lab.manual": ["*.md"],
        "lab.compile": ["*.cpp", "*.h"],
        "lab.report": ["*.css", "*.js", "*.html"],
    },
)
