# Builds the image, shows reviewers what changes, tests it, and publishes it, signed, from the main branch.
# Set the repository variable VLLM_IMAGES to where vllm-images comes from: a wheel's URL, or git+URL@COMMIT.
name: image

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

# An older commit's run must not move the tag after a newer one's.
concurrency: image-${{ github.ref }}

jobs:
  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
      # The job signs as itself, which Sigstore records in a public log. To avoid that, give `publish` a --key.
      id-token: write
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

      - run: vllm-images build --tag candidate

      - name: Compare it with the published image
        run: |
          if docker pull --quiet "$PUBLISHED"; then
            vllm-images diff "$PUBLISHED" candidate --markdown >> "$GITHUB_STEP_SUMMARY" || test $? = 1
          fi

      - name: Look for a GPU
        run: |
          device=$(docker inspect --format '{{index .Config.Labels "vllm-images.device"}}' candidate)
          if [ "$device" = cuda ] && ! command -v nvidia-smi; then
            echo "::warning::This runner has no GPU, so the image has served no request."
            echo "NO_GPU=1" >> "$GITHUB_ENV"
          fi

      - if: github.event_name != 'push'
        run: vllm-images test candidate --junit results.xml ${NO_GPU:+--no-server-test}

      - if: always() && github.event_name != 'push'
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: results.xml

      - if: github.event_name == 'push'
        uses: sigstore/cosign-installer@v4.1.2

      - name: Test, sign and publish it
        if: github.event_name == 'push'
        run: vllm-images publish --tag "$PUBLISHED" ${NO_GPU:+--no-server-test} >> "$GITHUB_STEP_SUMMARY"
