ARG IMAGE=vllm-openai:cuda
FROM $IMAGE
USER root
RUN pip install humanize
RUN vllm-add --record
USER 2000:0
