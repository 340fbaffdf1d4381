# The development environment. ./dev makes it, and makes a new one when this file changes.
name: regraft
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - libtorch=2.14.1
  - transformers=5.9
  - safetensors=0.7
  - peft=0.18
  - accelerate=1.13
  - cxx-compiler=2.0
  - gxx=15.3
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - libboost-headers=1.91
  - catch2=3.16
  - cli11=2.7
  - nlohmann_json=3.12
  - pybind11=3.0
  - clang-tools=22.1
  - clangxx=22.1
  - compiler-rt=22.1
  - pytest=9.1
  - pytest-xdist=3.8
  - selenium=4.51
  - graphviz=14.1
  - ruff=0.16
  - mypy=1.20
  - pip
  - pip:
      - import-linter==2.18.*
