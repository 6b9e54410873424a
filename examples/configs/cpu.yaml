# Two CPU processes. Without MPI, Accelerate starts several processes only for MULTI_GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: 'no'
num_machines: 1
num_processes: 2
use_cpu: false
