# `make docs` builds the manual as a site. The pages are the same files that GitHub shows.
site_name: fedrobust
docs_dir: .
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  /*
  !/*.md
  !/docs/
  !/benchmarks/
  !/clients/
  !/fedrobust/
  !/notebooks/
  !/proto/
  !/simulations/
  !/strategies/
  __pycache__/
  *.egg-info/

not_in_nav: |
  /benchmarks/
  /clients/
  /strategies/

theme:
  name: material
  font: false # so that the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer]
plugins: [search, same-dir]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, { toc: { permalink: true } }]

nav:
  - Home: README.md
  - docs/index.md
  - Tutorials:
      - docs/tutorials/consortium.md
      - docs/tutorials/deploy.md
      - docs/tutorials/write-a-rule.md
  - How-to guides:
      - docs/how-to/prepare-data.md
      - docs/how-to/screen.md
      - docs/how-to/preferences.md
      - docs/how-to/join.md
      - docs/how-to/improve-your-adapter.md
      - docs/how-to/serve.md
      - docs/how-to/next-month.md
      - docs/how-to/own-trainer.md
      - docs/how-to/gpus.md
      - docs/how-to/host.md
      - docs/how-to/track.md
      - docs/how-to/change-members.md
      - docs/how-to/gossip.md
      - docs/how-to/security-review.md
      - docs/how-to/company-network.md
      - docs/how-to/hide-updates.md
      - docs/how-to/privacy-budget.md
      - docs/how-to/replace-a-key.md
      - docs/how-to/act-on-a-finding.md
      - docs/how-to/compare-defences.md
      - docs/how-to/flower-app.md
      - docs/how-to/merge.md
      - docs/how-to/train-an-agent.md
      - docs/how-to/write-an-environment.md
  - Explanations:
      - docs/explanation/threat-model.md
      - docs/explanation/distillation.md
      - docs/explanation/default-defence.md
      - docs/explanation/architecture.md
      - docs/explanation/screening.md
      - docs/explanation/review.md
      - docs/explanation/audit.md
      - docs/explanation/hidden-updates.md
      - docs/explanation/privacy.md
      - docs/explanation/schedules.md
      - docs/explanation/gossip.md
      - docs/explanation/agents.md
  - docs/benchmarks.md
  - Reference:
      - docs/reference/settings.md
      - docs/reference/commands.md
      - docs/reference/python.md
      - docs/reference/plug-ins.md
      - docs/reference/matrices.md
      - docs/reference/data.md
      - docs/reference/formats.md
      - docs/reference/plan-and-scores.md
      - docs/reference/rules.md
      - docs/reference/attacks.md
      - docs/reference/set-ups.md
      - docs/reference/environments.md
      - docs/reference/teams.md
      - docs/reference/limits.md
      - docs/reference/sizing.md
      - docs/reference/glossary.md
  - CHANGELOG.md
  - CONTRIBUTING.md
