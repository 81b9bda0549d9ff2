site_name: jaxopt2
strict: true
exclude_docs: "*.py"
theme: readthedocs
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            filters: public
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - choosing.md
  - coming-from.md
  - problems.md
  - optimizers.md
  - training.md
  - ensembles.md
  - solving.md
  - proximal.md
  - derivatives.md
  - theory.md
  - inference.md
  - plots.md
  - scale.md
  - limits.md
  - benchmarks.md
  - architecture.md
  - reference.md
