"""vLLM as a teacher's engine. Importing this imports vLLM."""

import os

# In this process, so that states cross no socket, and a killed worker leaves nothing on its GPUs.
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # gRPC does not survive a fork.
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
