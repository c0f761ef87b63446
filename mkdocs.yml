site_name: rlrs
site_description: A fast data path for reinforcement learning in PyTorch
strict: true
use_directory_urls: false # So that site/index.html can be read from the disk.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: |
  /api/
  /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.prune, navigation.tabs]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link serves there and here.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            extensions: ["docs/hooks.py:Markdown"]
            # One entry may describe several arguments, so docs/hooks.py checks their names.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            show_labels: false
            show_symbol_type_heading: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Guide:
      - Train an agent: index.md
      - install.md
      - guide/own-environment.md
      - guide/many-actors.md
      - guide/recurrent.md
      - guide/hindsight.md
      - guide/offline.md
      - guide/world-model.md
      - guide/many-agents.md
      - guide/language-models.md
      - guide/own-loss.md
      - deployment.md
  - Reference:
      - training.md
      - Replay:
          - replay.md
          - processes.md
          - trajectories.md
          - heterogeneous.md
          - updates.md
          - hindsight.md
          - mixing.md
          - queues.md
          - compression.md
          - offline.md
          - format.md
      - Acting and learning:
          - environments.md
          - networks.md
          - estimators.md
          - losses.md
          - capture.md
          - recurrent.md
          - many-agents.md
          - language-models.md
      - Hardware:
          - gpu.md
          - device-storage.md
          - many-machines.md
      - from-torchrl.md
      - neighbours.md
      - architecture.md
      - contributing.md
  - Measurements:
      - results.md
      - performance.md
      - benchmarks.md
  - API reference: # docs/hooks.py adds a page for each module.
      - api.md
