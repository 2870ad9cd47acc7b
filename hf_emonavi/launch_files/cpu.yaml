# One process on the CPU, even where there is a GPU.
#   accelerate launch --config_file FOLDER/cpu.yaml -m hf_emonavi lora --config RECIPE.yaml
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_processes: 1
