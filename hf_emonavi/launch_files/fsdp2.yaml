# Several GPUs in one machine, with weights, gradients and optimizer state sharded by FSDP2.
#   accelerate launch --config_file FOLDER/fsdp2.yaml --num_processes 8 -m hf_emonavi lora --config RECIPE.yaml
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_state_dict_type: FULL_STATE_DICT  # with a sharded one, Trainer saves no model that loads by itself
