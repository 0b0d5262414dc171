# From the clone: micromamba create -f environment.yml   (or: conda env create -f environment.yml)
name: pleo_stage
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
