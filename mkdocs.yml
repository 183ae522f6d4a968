site_name: Halfsight
site_description: Cooperative multi-agent reinforcement learning under partial observability
# Pages then open from the file system, without a server.
use_directory_urls: false
exclude_docs: /hooks/
hooks:
  - docs/hooks/reference.py

theme:
  name: material
  # Web fonts would be fetched from a CDN.
  font: false
  features:
    - content.code.copy
    - navigation.sections

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_", "^__call__$"]
            members_order: source
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            separate_signature: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guide:
      - tutorial.md
      - comparison.md
      - choosing.md
      - usage.md
      - environments.md
      - jaxmarl.md
      - plugins.md
      - export.md
      - tuning.md
      - studies.md
      - slurm.md
      - reports.md
  - Methods:
      - networks.md
      - value-methods.md
      - elp.md
      - maddpg-m.md
      - ppo.md
      - messages.md
  - Tasks:
      - battles.md
      - spread.md
      - games.md
  - Measurements:
      - results.md
      - performance.md
  - Reference:
      - api.md
      - settings.md
      - terminology.md
      - bibliography.md
      - CHANGELOG.md
  - Internals:
      - architecture.md
      - development.md
