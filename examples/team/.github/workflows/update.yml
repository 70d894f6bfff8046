# Each day, locks the newest vLLM release and opens a pull request that lists the changes.
# The image file needs release = "latest". In the repository's settings, allow GitHub Actions to create pull requests.
name: update

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: update

jobs:
  # `lock` may run a package's build script, so this job can write nothing.
  lock:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Lock the newest release
        env:
          VLLM_IMAGES: ${{ vars.VLLM_IMAGES }}
        run: |
          pipx install "$VLLM_IMAGES"
          vllm-images lock --upgrade-package vllm --markdown > summary.md

      - uses: actions/upload-artifact@v4
        with:
          name: update
          path: |
            summary.md
            vllm-image.lock

  propose:
    needs: lock
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      actions: write
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5

      - uses: actions/download-artifact@v4
        with:
          name: update
          path: ${{ runner.temp }}/update

      - name: Open a pull request, once for each release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          new="$RUNNER_TEMP/update"
          release=$(find "$new/vllm-image.lock" -mindepth 1 -maxdepth 1 -name '[0-9]*' -printf '%f\n' | sort -V | tail -1)
          branch="vllm-$release"
          if [ -d "vllm-image.lock/$release" ] || [ -n "$(gh pr list --state all --head "$branch")" ]; then
            exit 0
          fi
          git switch --create "$branch"
          rm -r vllm-image.lock
          cp -r "$new/vllm-image.lock" .
          git add vllm-image.lock
          git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --message "Move to vLLM $release"
          git push --force origin "$branch"
          gh pr create --head "$branch" --title "Move to vLLM $release" --body-file "$new/summary.md"
          # A pull request that a workflow opens does not start the other workflows.
          gh workflow run image.yml --ref "$branch"
