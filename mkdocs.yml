site_name: Kenian
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [library, api_schemas, workers, services]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - quick-start.md
  - glossary.md
  - How to:
      - how-to/own-optimizer.md
      - how-to/own-data.md
      - how-to/own-loop.md
      - how-to/compare-runs.md
      - how-to/measure-curvature.md
      - how-to/train-with-kenian.md
      - how-to/deploy.md
  - Reference:
      - reference/api.md
      - reference/specs.md
      - reference/protocol.md
      - reference/cache.md
      - reference/training.md
      - reference/workloads.md
      - reference/plugins.md
      - reference/reports.md
      - reference/curvature.md
      - reference/trace-methods.md
      - reference/optimizer.md
      - reference/taylor.md
      - reference/proofs.md
      - reference/client.md
      - reference/rest.md
      - reference/service.md
  - results.md
  - architecture.md
