# From the top of the checkout: conda env create -f environment.yml
# conda-forge's Gymnasium and Ray are older than the lab needs, so pip installs what pyproject.toml declares.
name: lockstep-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -c constraints.txt
      - -e .[test]
