# DeepSpeed ZeRO. Stage 1 shards the optimizer's state, 2 also the gradients, 3 also the weights.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 8
use_cpu: false
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: none  # or cpu
  offload_param_device: none
  zero3_init_flag: false
