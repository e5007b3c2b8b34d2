# conda env create -f environment.yml && conda activate safl
name: safl
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - make
  - pip
  - pip:
      - --requirement requirements.txt
