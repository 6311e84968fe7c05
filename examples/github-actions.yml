# Fail a pull request that makes the server execute more instructions.
#
# Copy this file to .github/workflows/, and set the repository variable PAGELAB to what pip installs pagelab
# from: a directory of the repository, or git+URL@COMMIT.
name: Instructions

on: pull_request

permissions:
  contents: read

env:
  # The repository is PostgreSQL ("source"), or an extension ("extension").
  KIND: source
  # The SPEC that both sides start from. For an extension, name the release: pg=18.
  BASE: 8k
  # Built-in workloads, or files in the repository.
  WORKLOADS: index-only-scan index-lookup hash-join sort:in-memory
  MARGIN: 0.5%
  PAGELAB: ${{ vars.PAGELAB }}

jobs:
  instructions:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      # This checks out the pull request merged into its target, so the first parent is the target.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false

      - uses: actions/cache@v4
        with:
          path: ~/.cache/pagelab/ccache
          key: pagelab-ccache-${{ github.sha }}
          restore-keys: pagelab-ccache-

      - name: Install a compiler and valgrind
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends gcc libc6-dev make bison flex perl bzip2 patch git \
            pkg-config ccache tzdata libicu-dev liblz4-dev libzstd-dev libssl-dev libxml2-dev libxslt1-dev \
            uuid-dev libreadline-dev zlib1g-dev python3-venv valgrind

      - name: Install pagelab
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "${PAGELAB:?Set the repository variable PAGELAB}"
          echo "$RUNNER_TEMP/venv/bin" >>"$GITHUB_PATH"

      - name: Count instructions
        run: |
          git worktree add --quiet --detach "$RUNNER_TEMP/target" HEAD^1
          read -ra workloads <<<"$WORKLOADS"
          pagelab compare "$KIND=$RUNNER_TEMP/target,name=target" "$KIND=.,name=change" --base "$BASE" \
            "${workloads[@]/#/--workload=}" --measure instructions --profile --margin "$MARGIN" \
            --out "$RUNNER_TEMP/run"

      - name: Write the summary
        if: ${{ !cancelled() }}
        run: pagelab report "$RUNNER_TEMP/run" --format markdown >>"$GITHUB_STEP_SUMMARY"

      # A run that cannot be bundled, such as one on COPY data, is still judged.
      - name: Write the report and a bundle
        continue-on-error: true
        run: |
          mkdir "$RUNNER_TEMP/result"
          pagelab report "$RUNNER_TEMP/run" --format html >"$RUNNER_TEMP/result/report.html"
          pagelab report "$RUNNER_TEMP/run" --bundle "$RUNNER_TEMP/result/bundle.tar.gz" \
            --upstream "$(git rev-parse HEAD^1)" >"$RUNNER_TEMP/result/report.txt"

      - uses: actions/upload-artifact@v4
        with:
          name: pagelab
          path: ${{ runner.temp }}/result

      - name: Judge the result
        run: pagelab report "$RUNNER_TEMP/run" --fail-on-slower --fail-on-unsure >/dev/null
