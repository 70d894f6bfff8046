# Copy this to .github/workflows/images.yml in your copy of the project.
# It builds the upstream CPU images, tests them with the real triton-cpu, and publishes from the main branch.
name: images

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  SOURCES: upstream

jobs:
  cpu:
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

      - name: Make room for the images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      - name: Use the containerd image store, which can push zstd layers
        run: |
          echo '{"features": {"containerd-snapshotter": true}}' | sudo tee /etc/docker/daemon.json
          sudo systemctl restart docker

      - name: Build the three targets and run the container tests
        run: make container-tests

      # The tests skip their Triton kernel in an image that lacks triton-cpu. Here that must be a failure.
      - name: Prove that triton-cpu runs a kernel
        shell: bash
        run: |
          .venv/bin/vllm-images doctor vllm-openai:cpu --json | tee doctor.json
          grep --quiet 'ran a kernel on cpu' doctor.json

      - if: github.event_name == 'push'
        uses: sigstore/cosign-installer@v4.1.2

      - name: Publish vllm-openai
        if: github.event_name == 'push'
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          .venv/bin/vllm-images publish vllm-openai:cpu --tag "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/vllm-openai:cpu"
