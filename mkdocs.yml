# `make docs` builds the site. Its pages and their order come from the README, by way of the hook.
site_name: splitstep
site_dir: build/site
use_directory_urls: false  # So that it can be read from disk.
strict: true
validation:
  anchors: warn
  omitted_files: warn
hooks: [docs/hooks.py]
exclude_docs: "*.py"

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from elsewhere.
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            extensions: [docs/hooks.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
