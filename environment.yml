# conda env create -f environment.yml && conda activate safl
name: safl
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - make
  - pip
  - pip:
      - --requirement requirements.txt
