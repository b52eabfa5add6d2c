# Copy to .github/workflows/ in the repository that holds sweep.toml and the models.
name: TensorRT sweep

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Each run starts from the history that the one before saved.
concurrency:
  group: tensorrt-sweep

env:
  # What pip installs trtbisect from: a wheel or a checkout in this repository, or a URL.
  TRTBISECT: ./tools/trtbisect

jobs:
  sweep:
    # TensorRT-RTX builds without a GPU. Classic TensorRT needs a runner that has one.
    runs-on: ubuntu-latest
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install trtbisect and the builders
        run: |
          pip install "$TRTBISECT"
          python -m venv envs/stable && envs/stable/bin/pip install tensorrt-rtx==1.6.1.120
          python -m venv envs/nightly && envs/nightly/bin/pip install --pre tensorrt-rtx
      # A cache entry never changes, so each run saves a new one and restores the latest.
      - name: Restore the history
        id: history
        uses: actions/cache/restore@v4
        with:
          path: sweep-out
          key: tensorrt-sweep-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: tensorrt-sweep-
      - name: Sweep
        # Shorter than the job's limit, so that an unfinished sweep is saved and the next run resumes it.
        timeout-minutes: 320
        run: |
          rm -f sweep-out/{summary.md,junit.xml,index.html,sweep.json}
          trtbisect sweep sweep.toml -o sweep-out
      - name: Save the history
        if: always() && steps.history.outcome == 'success'
        uses: actions/cache/save@v4
        with:
          path: sweep-out
          key: ${{ steps.history.outputs.cache-primary-key }}
      - name: Show the summary
        if: always() && hashFiles('sweep-out/summary.md') != ''
        run: cat sweep-out/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Upload the matrix and the repros
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: tensorrt-sweep-${{ github.run_attempt }}
          path: |
            sweep-out
            !sweep-out/repros/*/private
