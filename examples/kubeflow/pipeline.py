"""One training step, on a volume that holds its data and its results.

kfp dsl compile --py examples/kubeflow/pipeline.py --output millrace.yaml
"""

from kfp import dsl, kubernetes

# A shell handles the optional checkpoint, as some back ends leave IfPresentPlaceholder unresolved.
SCRIPT = """\
set -euf
data=$1 log_dir=$2 epochs=$3 checkpoint=$4 gpu_count=$5 flags=$6

# On a retry, the log folder already holds a later checkpoint.
if [ -n "$checkpoint" ] && [ ! -e "$log_dir/checkpoint" ]; then
  if [ ! -f "$checkpoint/checkpoint.json" ]; then
    echo "$checkpoint holds no checkpoint.json" >&2
    exit 2
  fi
  mkdir -p "$log_dir"
  cp -RT "$checkpoint/" "$log_dir/checkpoint.partial"
  mv "$log_dir/checkpoint.partial" "$log_dir/checkpoint"
fi

if [ "$gpu_count" = 0 ]; then devices=cpu; else devices=cuda; fi
exec millrace-train --devices "$devices" $flags \\
  --data "$data" --epochs "$epochs" --out "$log_dir" --resume
"""


@dsl.container_component
def train(
    data: str, log_dir: str, epochs: int, checkpoint: str, gpu_count: str, flags: str
) -> dsl.ContainerSpec:
    return dsl.ContainerSpec(
        image="millrace",
        command=["sh", "-c", SCRIPT, "train"],
        args=[data, log_dir, epochs, checkpoint, gpu_count, flags],
    )


@dsl.pipeline(name="millrace")
def training(
    image: str,
    volume: str,
    data: str,
    log_dir: str,
    epochs: int = 1,
    checkpoint: str = "",
    gpu_type: str = "nvidia.com/gpu",
    gpu_count: str = "1",  # The back end reads every resource as a string.
    memory_limit: str = "16Gi",
    flags: str = "",
) -> None:
    step = train(
        data=data,
        log_dir=log_dir,
        epochs=epochs,
        checkpoint=checkpoint,
        gpu_count=gpu_count,
        flags=flags,
    )
    step.set_container_image(image)
    step.set_accelerator_type(gpu_type).set_accelerator_limit(gpu_count)
    step.set_memory_limit(memory_limit)
    step.set_retry(num_retries=3)
    # The cache would compare the paths, not what they hold.
    step.set_caching_options(False)
    kubernetes.mount_pvc(step, pvc_name=volume, mount_path="/mnt")
    # NCCL passes tensors through shared memory, of which a pod has only 64 MiB.
    kubernetes.empty_dir_mount(step, volume_name="shm", mount_path="/dev/shm", medium="Memory")
