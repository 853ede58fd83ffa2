site_name: jaxgamma
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Tutorials: [first-steps.md, tutorial.md]
  - How-to guides:
      - models.md
      - files.md
      - solvers.md
      - batches.md
      - after-solving.md
      - large-models.md
      - verification.md
      - counterexamples.md
      - fitting.md
      - rollouts.md
      - standard-errors.md
      - representation.md
      - learning.md
      - experiments.md
      - plots.md
      - recipes.md
  - Explanation: [theory.md, precision.md, performance.md, gpu.md, architecture.md]
  - Reference: [reference.md, formats.md, glossary.md]
  - For contributors: [contributing.md]
validation:
  anchors: warn
markdown_extensions: [tables, toc, pymdownx.superfences, {pymdownx.arithmatex: {generic: true}}]
hooks: [docs/mathematics.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/examples_as_code.py]
            heading_level: 3
            members_order: source
            separate_signature: false
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            inherited_members: true
            filters: ["!^_", "!^tree_"]
            docstring_options: {warnings: false}
exclude_docs: "*.py"
