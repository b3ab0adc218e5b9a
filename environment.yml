# The same packages as pyproject.toml; a test keeps the two in step.
name: gmbm
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - filelock>=3.13
  - huggingface_hub>=0.25
  - jinja2>=3.1
  - matplotlib>=3.9
  - numpy>=1.26
  - openpyxl>=3.1
  - pandas>=2.2
  - pillow>=10.3
  - pycocotools>=2.0.8
  - safetensors>=0.4
  - scikit-learn>=1.5
  - scipy>=1.13
  - seaborn>=0.13
  - pytorch>=2.5
  - torchvision>=0.20
  - ipykernel>=6.29
  - jupyterlab>=4.2
  - nbconvert>=7.16
  - papermill>=2.6
  - hypothesis>=6.100
  - mypy>=1.11
  - pytest>=8
  - pytest-xdist>=3.6
  - ruff>=0.9
  - pip
  - pip:
      - fairlearn>=0.11
      - --editable .
