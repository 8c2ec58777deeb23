# Copy this to .github/workflows/. It takes the backends and the level from [tool.opcheck].
# If your backend has failures, run it once by hand on main with `accept`, to make the baseline.
name: opcheck

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      accept:
        description: Accept the results of main as the baseline, with their failures
        type: boolean

permissions:
  contents: read

jobs:
  shard:
    # A fork's code must not run on your machine. A fork can edit this line, so also require
    # approval for all external contributors, in the repository's settings for Actions.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: self-hosted # a machine with GPUs
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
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
      - if: needs.shard.result == 'skipped'
        run: |
          echo "::error::Nothing was checked. Review this fork's change, and push it to a branch here."
          exit 1
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v5
        with:
          pattern: shard-*
          path: shards
      - name: Fetch the baseline of main
        uses: actions/cache/restore@v4
        with:
          path: reports/*.jsonl
          key: opcheck-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: opcheck-
      - name: Merge the shards, and judge them
        env:
          ACCEPT: ${{ inputs.accept && github.ref == 'refs/heads/main' }}
        run: |
          if [ "$ACCEPT" = true ]; then
            opcheck report shards --out reports || test $? = 1 # failures, but no missing shard
            cp reports/results.jsonl reports/baseline.jsonl
          elif [ -f reports/results.jsonl ]; then
            opcheck report shards --out reports --baseline reports
          else
            opcheck report shards --out reports
          fi
      - name: Save the baseline, if main has passed or was accepted
        uses: actions/cache/save@v4
        if: github.ref == 'refs/heads/main'
        with:
          path: reports/*.jsonl
          key: opcheck-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() && hashFiles('reports/summary.md') }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: reports
          overwrite: true
