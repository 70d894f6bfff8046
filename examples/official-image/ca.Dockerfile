ARG IMAGE=vllm-openai:cuda
FROM $IMAGE
USER root
COPY company-ca.crt /usr/local/share/ca-certificates/
RUN update-ca-certificates
USER 2000:0
