# From the repository's root: micromamba create -f environment.yml (or mamba, or conda env create)
name: k3lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - make
  - pip:
      - --editable .[dev]
