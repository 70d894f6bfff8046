# Checks the lock, builds the image, shows reviewers what changes, tests it, and publishes it from the main branch.
# Set the repository variable VLLM_IMAGES to where vllm-images comes from: a wheel's URL, or git+URL@COMMIT.
name: image

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install vllm-images, and log in
        env:
          VLLM_IMAGES: ${{ vars.VLLM_IMAGES }}
          TOKEN: ${{ github.token }}
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          pipx install "$VLLM_IMAGES"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          echo "PUBLISHED=ghcr.io/${GITHUB_REPOSITORY,,}:latest" >> "$GITHUB_ENV"

      - run: vllm-images lock --check

      - run: vllm-images build --tag candidate

      - name: Compare it with the published image
        run: |
          if docker pull --quiet "$PUBLISHED"; then
            vllm-images diff "$PUBLISHED" candidate --markdown >> "$GITHUB_STEP_SUMMARY" || test $? = 1
          fi

      - name: Test it
        run: |
          device=$(docker inspect --format '{{index .Config.Labels "vllm-images.device"}}' candidate)
          if [ "$device" = cuda ] && ! command -v nvidia-smi; then
            echo "::warning::This runner has no GPU, so the image has served no request."
            set -- --no-server-test
          fi
          vllm-images test candidate --junit results.xml "$@"

      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: results.xml

      - name: Publish
        if: github.event_name == 'push'
        run: |
          docker tag candidate "$PUBLISHED"
          docker push "$PUBLISHED"
