{% set project = load_file_data("../pyproject.toml", from_recipe_dir=True).get("project", {}) %}

package:
  name: jitsparse
  version: {{ project.get("version") }}

# Not the whole clone: conda-build would copy its virtual environment too.
source:
  - path: ../jitsparse
    folder: jitsparse
  - path: ../pyproject.toml
  - path: ../README.md
  - path: ../LICENSE

build:
  noarch: python
  script: {{ PYTHON }} -m pip install . --no-deps --no-build-isolation
  entry_points:
    - jitsparse = jitsparse._cli:main

requirements:
  host:
    - python {{ project.get("requires-python") }}
    - pip
    - setuptools >=77
  run:
    - python {{ project.get("requires-python") }}
    {% for dependency in project.get("dependencies", []) %}
    - {{ dependency | replace("torch", "pytorch") | replace(">=", " >=") }}
    {% endfor %}
  run_constrained:
    - anndata >=0.11
    - cupy >=14

test:
  source_files:
    - README.md
  requires:
    - pytorch * cpu*
  commands:
    - jitsparse info

about:
  summary: {{ project.get("description") }}
  license: {{ project.get("license") }}
  license_file: LICENSE
