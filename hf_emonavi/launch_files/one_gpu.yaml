# One GPU. Choose another with --gpu_ids.
#   accelerate launch --config_file recipes/accelerate/one_gpu.yaml recipes/lora.py --config recipes/lora.yaml
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
gpu_ids: "0"
