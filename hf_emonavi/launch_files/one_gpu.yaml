# One GPU. Choose another with --gpu_ids.
#   accelerate launch --config_file FOLDER/one_gpu.yaml -m hf_emonavi lora --config RECIPE.yaml
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
gpu_ids: "0"
