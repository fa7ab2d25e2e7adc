# Zensical reads this file. docs/build.py runs it, on a copy in which docs/theme is also theme/.
site_name: patchimp
site_description: Which raster covariates does a fitted model rely on?
use_directory_urls: false # so that site/index.html opens without a server

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - which-question.md
      - gallery.md
  - How to:
      - guide.md
      - Bring your data:
          - stores.md
          - rasters.md
          - points.md
      - Bring your model:
          - tables.md
          - networks.md
          - r.md
          - models.md
      - Ask other questions:
          - Conditional: conditional.md
          - Refit: refit.md
          - Selection: selection.md
          - Shapley values: shapley.md
          - Effects: effects.md
          - Interactions: interactions.md
          - reports.md
      - Make maps:
          - maps.md
          - Applicability: applicability.md
          - map-reports.md
      - Run large jobs:
          - files.md
          - command-line.md
          - clusters.md
          - shortcuts.md
  - Explanations:
      - reading.md
      - intervals.md
      - methods.md
      - simulations.md
      - performance.md
  - Reference:
      - api.md
      - metrics.md
      - limits.md
      - results.md
      - formats.md
      - CHANGELOG.md
  - For maintainers:
      - architecture.md
      - CONTRIBUTING.md

theme:
  font: false
  palette:
    primary: teal
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - toc.follow
extra_css: [theme/site.css]

markdown_extensions:
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as on GitHub
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      custom_templates: theme
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [dataclasses, "theme/docstrings.py:Docstrings"]
            filters: ["!^_", "!^(arranged|bind|needs_target|question)$"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
