site_name: Lockstep Lab
strict: true
hooks: [docs/hooks.py]
exclude_docs: hooks.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
extra_css: [site.css]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc: {permalink: true}
nav:
  - Home: index.md
  - Getting started: [install.md, tutorial.md]
  - Training:
      [auto.md, choosing.md, specs.md, envs.md, batched-envs.md, multi-agent.md, metrics.md, demos.md, applied.md]
  - Results: [reports.md, troubleshooting.md, resuming.md, policies.md, tracking.md]
  - Experiments: [search.md, studies.md, comparing.md, clusters.md, speed.md]
  - Your own code: [python.md, variants.md, nets.md, extending.md]
  - Coming from: [sb3.md, slm-lab.md]
  - Reference:
      - Spec keys: reference.md
      - algorithms.md
      - api.md
      - env-reference.md
      - results.md
      - checkpoints.md
      - statistics.md
      - glossary.md
      - benchmarks.md
      - architecture.md
      - Changelog: source/CHANGELOG.md
