# Builds the specs in pipelines/ and keeps the store between runs. To use it in your own repository,
# copy it and change the two lines that are marked.
name: htpflow

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    env:
      SPECS: pipelines/conv1x1.yaml pipelines/resnet50.yaml # your specs
    steps:
      # The history, without its files, lets a pull request find its base and the baselines there.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          filter: blob:none
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install ".[examples]" # your requirements, with htpflow among them

      # A pull request restores its base branch's store, so it builds only what it changed.
      # Its summary shows what moved against its base commit, whose figures are in that store or in a
      # shared cache. Without either, it compares with the committed baselines.
      - uses: actions/cache/restore@v4
        with:
          path: .htpflow
          key: htpflow-${{ github.sha }}
          restore-keys: htpflow-

      - name: Build
        run: |
          read -ra specs <<<"$SPECS"
          htpflow run "${specs[@]}" --keep-going --junit results/junit.xml --summary "$GITHUB_STEP_SUMMARY"

      - if: ${{ !cancelled() && github.event_name == 'push' }}
        run: htpflow cache prune --max-size 5GB
      - if: ${{ !cancelled() && github.event_name == 'push' }}
        uses: actions/cache/save@v4
        with:
          path: .htpflow
          key: htpflow-${{ github.sha }}

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: htpflow
          path: |
            results/
            build/*/manifest.json
            build/*/report.html
            build/*/bundle/**/bundle.dlc
