site_name: Shardwise
site_dir: build/site
use_directory_urls: false  # so that the pages open from the disk
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
hooks: [scripts/mkdocs_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # the source is read, not imported, so torch is not needed
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Start:
      - tutorial.md
      - deepspeed.md
      - fsdp2.md
      - troubleshooting.md
  - Training:
      - engine.md
      - sharding.md
      - tensors.md
      - gpus.md
      - optimizers.md
      - checkpoints.md
      - config.md
      - frameworks.md
      - mindspore.md
  - Parallel axes:
      - parallelism.md
      - long-context.md
      - tensor-parallelism.md
      - expert-parallelism.md
      - pipeline-parallelism.md
  - Commands:
      - launching.md
      - finetune.md
      - planning.md
  - Reference:
      - api.md
      - config-reference.md
      - benchmarks.md
  - Development:
      - architecture.md
      - contributing.md
