site_name: jbayes
site_description: Bayes decisions at scale, in Python and JAX
site_dir: build/site
# Plain .html files also open from a folder. Only the search needs a server.
use_directory_urls: false
hooks: [docs/site/hooks.py]
exclude_docs: |
  site/*
  !site/style.css
watch: [README.md, jbayes]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The reader's own fonts, so that nothing loads from another host.
  font: false
  icon:
    logo: material/chart-bell-curve
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Light}
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight, toc.integrate]
extra_css: [site/style.css]

markdown_extensions:
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on a git host.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      # So that `fit` finds `jb.fit(x, y)`.
      separator: '[\s\-.,:=()\[\]"/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [docs/site/reference.py]
            group_by_category: false
            heading_level: 2
            # The style sheet wraps a long signature.
            line_length: 10000
            # A page lists the methods that users call.
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - concepts.md
      - choosing.md
      - equivalents.md
      - Guides:
          - guides/credit.md
          - guides/error-rate.md
          - guides/class-map.md
          - guides/text.md
          - guides/network.md
  - Manual:
      - Models:
          - classifier.md
          - densities.md
          - model-files.md
      - Fitting:
          - automatic.md
          - fitting.md
          - validation.md
          - calibration.md
          - selection.md
          - projection.md
      - Scoring:
          - scoring.md
          - reasons.md
          - drift.md
      - Error rates:
          - errors.md
          - simulation.md
          - studies.md
          - plots.md
      - Data and jobs:
          - command-line.md
          - files.md
          - sparse.md
          - rasters.md
          - scheduled-jobs.md
          - object-stores.md
      - With other tools:
          - jax.md
          - gpu.md
          - sklearn.md
          - interchange.md
  - API reference:
      - reference/index.md
      - reference/classifier.md
      - reference/densities.md
      - reference/fitting.md
      - reference/adjusting.md
      - reference/scoring.md
      - reference/errors.md
      - reference/selection.md
      - reference/files.md
      - reference/plots.md
      - reference/sklearn.md
      - reference/extending.md
  - Project:
      - performance.md
      - architecture.md
      - Changes: changelog.md
