ARG IMAGE=vllm-openai:cuda
FROM $IMAGE
USER root
RUN uv pip install --system 'vllm[audio]'
USER 2000:0
