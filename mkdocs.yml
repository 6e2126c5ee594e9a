# `make docs` copies the pages to build/pages, in the places that they have in the project.
site_name: hierloss
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # so that the site opens from a folder
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # which would be fetched from another site

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub does

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - A table to code:
      - docs/guide.md
      - docs/promise.md
      - docs/sources.md
      - docs/large.md
      - docs/serving.md
      - docs/files.md
  - A model of your own:
      - docs/own-model.md
      - docs/graphs.md
      - docs/encoders.md
      - docs/scikit-learn.md
      - docs/speed.md
  - Experiments:
      - docs/fine-tuning.md
      - docs/experiments.md
      - docs/choosing-a-method.md
      - docs/quality.md
  - To look up:
      - docs/training.md
      - docs/api.md
      - docs/reference.md
      - docs/metrics.md
      - docs/mathematics.md
      - docs/architecture.md
      - CHANGELOG.md
