"""The doctor: the gate's checks plus live probes, for any environment with vLLM in it.

It is sent into other people's images too, so it runs on Python 3.10 and assumes none of this project's files.
"""
