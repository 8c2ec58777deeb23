# Copy this to .github/workflows/. It takes the backends and the level from [tool.opcheck].
name: opcheck

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  shard:
    runs-on: self-hosted # a machine with GPUs
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt # which names opcheck's git URL
      - name: Check this shard
        # Status 1 is for the gate to judge, against the baseline.
        run: opcheck run --shard ${{ matrix.shard }}/${{ strategy.job-total }} --out reports || test $? = 1
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: reports/results.jsonl
          overwrite: true

  gate:
    needs: shard
    if: ${{ !cancelled() }} # a missing shard must fail it, and not skip it
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v5
        with:
          pattern: shard-*
          path: shards
      - name: Fetch the last good results of main
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: opcheck-${{ github.sha }}
          restore-keys: opcheck-
      - name: Merge the shards, and judge them
        # On main it goes without, so that a merged change of the plan becomes the baseline.
        run: |
          if [ "$GITHUB_EVENT_NAME" = pull_request ] && [ -d baseline ]; then
            opcheck report shards --out reports --baseline baseline
          else
            opcheck report shards --out reports
          fi
      - if: ${{ !cancelled() }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: reports
          overwrite: true
      - if: github.event_name == 'push'
        run: mkdir -p baseline && cp reports/results.jsonl baseline/
      - uses: actions/cache/save@v4
        if: github.event_name == 'push'
        with:
          path: baseline
          key: opcheck-${{ github.sha }}
