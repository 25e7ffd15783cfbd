# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build
# One worker takes all of the machine's GPUs; it needs the NVIDIA Container Toolkit.
services:
  worker:
    image: kenian:cuda
    build:
      args:
        # CUDA 13 needs driver 580 and a GPU newer than the V100. For an older one, set both
        # variables, such as to https://download.pytorch.org/whl/cu126 and 2.11.0.
        TORCH_VERSION: ${KENIAN_TORCH_VERSION:-}
        TORCH_INDEX: ${KENIAN_TORCH_INDEX:-https://download.pytorch.org/whl/cu132}
    shm_size: 8gb
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
