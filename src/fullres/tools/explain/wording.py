"""The usual advice for each kind of failure, and notes on some popular trainers."""

from dataclasses import dataclass

from .failure import Kind


@dataclass(frozen=True)
class Advice:
    headline: str
    why: str
    step: str
    typed: str | None = None  # a line to type, which ends `step`
    budget: str | None = None  # set where a budget would help; `step` then leads up to it
    tile: str | None = None  # set where tiles are needed even if memory is not short
    command: str | None = None
    notes: tuple[str, ...] = ()


_IF_CPU_TRAINING = "If this is PyTorch training on the CPU, run it under a budget:"
CANNOT = "fullres cannot help"

BY_KIND = {
    Kind.BUDGET_TOO_SMALL: Advice(
        "A fullres budget was too small.",
        "Something that cannot be tiled or spilled did not fit in the budget.",
        "Read the BudgetError: it names the op, your line and a budget that would do.",
    ),
    Kind.WHOLE_DATA_SET: Advice(
        "TensorFlow ran out of GPU memory while it copied a whole array there.",
        "Arrays that are passed to fit, predict or from_tensor_slices go to the GPU in one piece. "
        "So this is probably the whole data set, and a smaller batch_size changes nothing.",
        "Pass batches, from a keras.utils.Sequence or from a tf.data.Dataset that is made inside "
        "`with tf.device('CPU'):`. That needs no budget.",
    ),
    Kind.KERNEL_TOO_LARGE: Advice(
        "This is not a lack of memory: a kernel was built for a larger kind of GPU.",
        "It needs more on-chip shared memory, registers or threads than one block has here. "
        f"That is neither VRAM nor /dev/shm, and {CANNOT}.",
        "Lower the kernel's block size or num_stages, or turn it off (attn_implementation='sdpa').",
    ),
    Kind.TOO_MANY_MAPPINGS: Advice(
        "Linux refused a small memory mapping, probably because the process has too many.",
        "Each tensor from a loader worker is one mapping for as long as it is kept, and the usual "
        f"limit is 65,530. A larger /dev/shm changes nothing, and {CANNOT}.",
        "Keep .clone() of what you keep from a batch, or raise the limit (vm.max_map_count).",
    ),
    Kind.MAPPING_TOO_LARGE: Advice(
        "Linux refused to map a large file into host memory.",
        f"It is larger than RAM and swap together, or than ulimit -v allows. {CANNOT} with that.",
        "Add swap, ask for more memory, or split the file (a checkpoint, into shards).",
    ),
    Kind.INDEX_LIMIT: Advice(
        "One tensor is too large for a GPU kernel, however much memory is free.",
        "Many kernels count with 32-bit integers, which end at about 2.1 billion elements.",
        "Run it in tiles, so that the kernel sees one piece of the tensor at a time:",
        budget="auto",
        tile="256MiB",
        notes=("An op that fullres cannot split must still fit. If not, use a smaller input.",),
    ),
    Kind.ABSURD_SIZE: Advice(
        "{name} asked for an array that no machine could hold.",
        "Such a size comes from a mistake: a broadcast that was not meant, a value used as a "
        f"count, a damaged file, or an integer that overflowed. {CANNOT} with that.",
        "Print the shapes and sizes that go into the line that failed.",
    ),
    Kind.WRONG_BUILD: Advice(
        "This is not about memory: the installed software cannot use this GPU.",
        "It was built without kernels for this GPU, or the NVIDIA driver is missing or too old.",
        "Install a build that supports the GPU, and update the driver.",
    ),
    Kind.PINNING_FAILED: Advice(
        "Pinning memory for a copy failed, probably for lack of host memory (RAM).",
        "CUDA says 'out of memory' for pinned host memory too, and Windows and WSL allow less of "
        f"it than there is RAM. {CANNOT}: a budget does not cover it.",
        "Copy less at a time. In a DataLoader, set pin_memory=False or lower num_workers.",
        notes=("Pinning also needs some memory on GPU 0. See if that one is full.",),
    ),
    Kind.LIBRARY_FAILED: Advice(
        "This may be GPU memory, but the log does not say so.",
        "A GPU library gave up ({detail}). It does that when it has no room for a workspace, and "
        "also when the driver, the library and the GPU do not match.",
        "Run once with a much smaller input. If that fails too, it is the installation.",
    ),
    Kind.ILLEGAL_ACCESS: Advice(
        "A GPU kernel touched memory that is not its own. This is probably not a lack of memory.",
        "The usual reasons are a bad index or a custom op. It can also come from a tensor of more "
        "than 2**31 elements, or from a nearly full GPU.",
        "Run once with the environment variable CUDA_LAUNCH_BLOCKING=1, so that the traceback "
        "names the op at fault.",
    ),
    Kind.HOST_FULL: Advice(
        "{name} ran out of host memory (RAM), not GPU memory.",
        "The system refused to give it memory for a tensor.",
        "Run it under a budget, which spills tensors on the CPU to disk:",
        budget="auto",
    ),
    Kind.LOADER_FULL: Advice(
        "A data loader worker ran out of host memory (RAM), not GPU memory.",
        "Each worker holds its own copy of the dataset and several batches. "
        f"{CANNOT}: a budget does not cover loader workers.",
        "Lower num_workers and prefetch_factor.",
    ),
    Kind.ARRAY_TOO_LARGE: Advice(
        "The program ran out of host memory (RAM), not GPU memory.",
        f"It asked for more than the system had left. {CANNOT}: a budget covers the "
        "tensors of PyTorch and TensorFlow, not NumPy's arrays or another library's.",
        "Load the data in pieces, or map it from a file with numpy.memmap.",
    ),
    Kind.COMMIT_LIMIT: Advice(
        "Windows ran out of host memory: RAM and the paging file are both spoken for.",
        "Each data loader worker is a new process that loads the framework's libraries again. "
        f"{CANNOT}: a budget does not cover libraries or loader workers.",
        "Set num_workers=0. If you need the workers, enlarge the paging file.",
    ),
    Kind.KERNEL_KILL: Advice(
        "The machine ran out of host memory (RAM), and Linux killed {detail}.",
        "The kernel kills the largest process, which need not be the one that grew last. "
        "The GPU is not involved.",
        _IF_CPU_TRAINING,
        budget="auto",
    ),
    Kind.JOB_LIMIT: Advice(
        "The job passed its limit on host memory (RAM), and was killed.",
        "The limit is the scheduler's or the container's, and counts loader workers too. "
        "The GPU is not involved.",
        "Ask for more: --mem in SLURM, --memory in Docker.",
        notes=(
            "For PyTorch training on the CPU, fullres run with a --budget below the job's limit "
            "keeps the tensors inside it.",
        ),
    ),
    Kind.KILLED: Advice(
        "The process was killed, probably for lack of host memory (RAM). The log does not say.",
        "Linux kills a process without a word when RAM runs out. A time limit, or a person "
        "running kill -9, looks the same.",
        "On that machine, look for the kernel's own record:",
        typed="dmesg -T | grep -i 'killed process'",
    ),
    Kind.WORKER_KILLED: Advice(
        "A worker process died, perhaps for lack of host memory (RAM). The log does not say.",
        "Each worker holds its own copy of the dataset and several batches, but a crash or a kill "
        f"looks the same. {CANNOT}: a budget does not cover loader workers.",
        "Run once with num_workers=0. A bug then shows its own error, and less RAM is needed.",
    ),
    Kind.SHM_FULL: Advice(
        "The data loader ran out of shared memory, not GPU memory.",
        "Workers hand over batches through /dev/shm, and Docker gives it only 64 MiB by default. "
        f"{CANNOT}: a budget does not cover loader workers.",
        "Enlarge it (docker run --shm-size=8g), or set num_workers=0.",
    ),
    Kind.BUS_ERROR: Advice(
        "A bus error, probably for lack of shared memory. The log does not prove it.",
        "Loader workers hand over batches through /dev/shm, and Docker gives it only 64 MiB by "
        f"default. A mapped file that was cut short looks the same. {CANNOT} with either.",
        "See whether it has room for a few batches for each worker. If not, enlarge it "
        "(docker run --shm-size=8g) or set num_workers=0:",
        typed="df -h /dev/shm",
    ),
    Kind.RAGGED_BATCH: Advice(
        "This is not about memory: the items in one batch differ in size.",
        f"A batch is one tensor, so its images need one shape. {CANNOT} with that.",
        "Pad the images of a batch to one size, in a collate_fn, or use a batch of 1.",
    ),
    Kind.BATCH_OF_ONE: Advice(
        "This is not a memory error, though it may follow from one.",
        "Batch norm got one value for each channel: a batch of 1, pooled to 1x1 or flattened.",
        "Check the batch size. If it is above 1, the last batch came up short: set drop_last=True.",
        notes=(
            "If you lowered it to 1 to save memory, put it back and use fullres run. A smaller "
            "batch also changes the batch statistics.",
        ),
    ),
    Kind.DEVICE_ASSERT: Advice(
        "This is not about memory: a check inside a GPU kernel failed.",
        f"Usually a label or an index is out of range, such as 255 in a mask. {CANNOT} with that.",
        "Run one batch on the CPU, where the error names the bad value.",
    ),
    Kind.UNREAD_MEMORY_ERROR: Advice(
        "The log speaks of running out of memory, but not in a format that fullres knows.",
        "It does not say which memory. A budget can help only if PyTorch or TensorFlow asked.",
        "Run again and watch nvidia-smi and the system's memory monitor, to see which one fills.",
    ),
    Kind.BUG: Advice(
        "The error in this log is not one that a lack of memory raises.",
        f"It points to the code, the data or the installation. {CANNOT} with that.",
        "Start from this error:",
    ),
    Kind.OTHER_ERROR: Advice(
        "fullres does not know this error, so it cannot say whether memory was the cause.",
        "The log has none of the messages that fullres can read.",
        "Run once with a much smaller input. If that works, try fullres run. The error was:",
    ),
    Kind.WARNING_ONLY: Advice(
        "This is a warning, not a failure.",
        "{name} wanted more memory, did not get it, and went on another way. At worst it ran "
        "more slowly.",
        "Nothing. If the run did stop, the reason is in a part of the log that is missing here.",
    ),
    Kind.NO_ERROR: Advice(
        "fullres found no error that it knows, so it cannot say whether memory ran out.",
        "A process that is killed may print nothing. Errors also go to standard error, which may "
        "not have been saved.",
        "If the run failed, save both streams and explain that file:",
        typed="python train.py > run.log 2>&1",
    ),
}

TOOL_NOTES = {
    ("deeplabcut", "tensorflow"): (
        "In DeepLabCut's pose_cfg.yaml, global_scale shrinks the frames and loses detail, and "
        "max_input_size silently skips those whose area is too large. Under a budget, neither "
        "has to be lowered."
    ),
    ("dannce", None): (
        "In DANNCE, memory follows nvox cubed, times the batch. vol_size sets only the spacing "
        "of the voxels."
    ),
    ("object_detection", "tensorflow"): (
        "The detection API's resizer also enlarges small images (640x480 becomes 800x600), and a "
        "feature stride of 8 has four times the features of 16."
    ),
    ("detectron2", "pytorch"): (
        "In Detectron2, a rotation with expand=True enlarges the image: 1920x1080 becomes up to "
        "2121x2121, which is 2.2 times the pixels."
    ),
}
