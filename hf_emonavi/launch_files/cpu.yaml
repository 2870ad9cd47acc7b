# One process on the CPU, even where there is a GPU.
#   accelerate launch --config_file recipes/accelerate/cpu.yaml recipes/lora.py --config recipes/lora.yaml
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_processes: 1
