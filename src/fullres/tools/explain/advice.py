"""Puts a diagnosis into words: what happened, why, and the one thing to do next."""

from dataclasses import replace

from .diagnosis import cap_binds
from .failure import BEYOND_COUNTING, Diagnosis, Failure, Kind
from .scan import ScanResult
from .suggest import PLACEHOLDER, budget_for, command_for
from .wording import BY_KIND, CANNOT, TOOL_NOTES, Advice

_NAMES = {"pytorch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX"}
_SERVED = "pytorch", "tensorflow"
_NOT_JAX = (
    "fullres runs PyTorch and TensorFlow code, so it cannot run this JAX program as it is. The way "
    "across is Keras 3 with KERAS_BACKEND=torch, which runs Keras models on PyTorch."
)
_WHICH_TENSORFLOW = (
    "fullres needs TensorFlow 2.10 or later, and PyTorch beside it. A script for TensorFlow 1 runs "
    "there after `import tensorflow.compat.v1 as tf` and `tf.disable_v2_behavior()`."
)
_UNDER_BUDGET = "Run it under a budget. The model, the input size and the results stay the same:"
_ABSURD = 1 << 44  # bytes in one request
_WITHOUT_BUDGETS = ("MPS", "XPU", "DirectML", "TPU")


def advise(found: ScanResult, diagnosis: Diagnosis) -> Advice:
    failure = found.failure
    name = _NAMES.get(failure.framework or "", "The program")
    if (failure.requested or 0) >= _ABSURD or failure.detail == BEYOND_COUNTING:
        advice = _for_kind(replace(failure, kind=Kind.ABSURD_SIZE), name)
    elif failure.kind is Kind.DEVICE_FULL:
        advice = _for_device(found, diagnosis, name)
    else:
        advice = _for_kind(failure, name)
    if failure.kind is Kind.WORKER_KILLED:
        advice = replace(advice, notes=_worker_notes(found))
    if failure.guessed and failure.kind.value.certain:
        hedge = advice.headline.replace(" ran out", " probably ran out", 1)
        advice = replace(advice, headline=f"{hedge} The log does not settle it.")
    notes = [
        _WHICH_TENSORFLOW if failure.framework == "tensorflow" and advice.budget else None,
        _NOT_JAX if failure.framework == "jax" else None,
        failure.remark,
    ]
    advice = replace(advice, notes=(*filter(None, notes), *advice.notes))
    return _with_command(advice, advice.budget, found) if advice.budget else advice


def _for_kind(failure: Failure, name: str) -> Advice:
    advice, kind = BY_KIND[failure.kind], failure.kind
    words = {"name": name, "detail": failure.detail or "a process"}
    advice = replace(
        advice, headline=advice.headline.format(**words), why=advice.why.format(**words)
    )
    if kind in (Kind.BUG, Kind.OTHER_ERROR):
        return replace(advice, typed=failure.detail)
    if kind is Kind.WRONG_BUILD and failure.framework == "pytorch":
        step = "This prints the command that installs the right build of PyTorch:"
        return replace(advice, step=step, typed="fullres doctor")
    if kind is Kind.INDEX_LIMIT and failure.backend in _WITHOUT_BUDGETS:
        return Advice(advice.headline, advice.why, _on_the_cpu(failure), budget="auto")
    if kind is Kind.HOST_FULL and failure.framework == "tensorflow":
        note = "A budget does not shrink the shuffle, cache and prefetch buffers of tf.data."
        return replace(advice, notes=(note,))
    if kind is Kind.HOST_FULL and failure.framework != "pytorch":
        return replace(advice, step="Use a smaller input or batch.", budget=None)
    if kind is Kind.KERNEL_KILL and failure.detail == "pt_data_worker":
        return replace(BY_KIND[Kind.LOADER_FULL], headline=advice.headline)
    if kind is Kind.KERNEL_KILL:
        note = f"If it trains on a GPU, {CANNOT}: lower num_workers, or cache less data in RAM."
        return replace(advice, notes=(note,))
    if kind is Kind.RAGGED_BATCH and failure.framework == "tensorflow":
        step = (
            "Pad the images to one size: pad_to_max_dimension or fixed_shape_resizer in the "
            "detection API, padded_batch in tf.data."
        )
        return replace(advice, step=step)
    if kind is Kind.LIBRARY_FAILED and failure.framework in _SERVED:
        return replace(advice, notes=("If that works, it is memory: use fullres run.",))
    if kind is Kind.ARRAY_TOO_LARGE and failure.dtype == "float64":
        return replace(advice, notes=("The array is float64. float32 needs half as much.",))
    return advice


def _worker_notes(found: ScanResult) -> tuple[str, ...]:
    notes = []
    if found.earlier_error:
        notes.append(f"This earlier error may be the real reason: {found.earlier_error}")
    if "nnunet" in found.tools:
        notes.append(
            "In nnU-Net, the environment variable nnUNet_n_proc_DA sets the number of workers for "
            "training. Prediction has -npp and -nps, and preprocessing has -np."
        )
    return tuple(notes)


def _on_the_cpu(failure: Failure) -> str:
    return (
        f"Budgets apply to CUDA GPUs and the CPU, not to {failure.backend}. Lower the batch "
        "size, or point the script at the CPU and run it under a budget:"
    )


def _for_device(found: ScanResult, diagnosis: Diagnosis, name: str) -> Advice:
    failure = found.failure
    headline = f"{name} ran out of {'TPU' if failure.backend == 'TPU' else 'GPU'} memory."
    if diagnosis.cause == "other_process":
        return _for_taken_gpu(failure, headline)
    why, notes = _device_reason(failure, diagnosis), _device_notes(found, diagnosis)
    if failure.framework not in _SERVED:
        why += f" {CANNOT}: a budget covers only what PyTorch and TensorFlow allocate."
        step = "Use a smaller input or batch, or the model's PyTorch version under a budget."
        return Advice(headline, why, step, notes=notes)
    if failure.backend in _WITHOUT_BUDGETS:
        return Advice(headline, why, _on_the_cpu(failure), budget="auto", notes=notes)
    step = _UNDER_BUDGET
    if diagnosis.cause == "fragmentation":
        setting = "TF_GPU_ALLOCATOR=cuda_malloc_async"
        if failure.framework == "pytorch":
            setting = (
                f"PYTORCH_{failure.backend}_ALLOC_CONF=expandable_segments:True. On Windows, or "
                "before PyTorch 2.1, use max_split_size_mb:128 as its value"
            )
        step = f"Set the environment variable {setting}. If it still fails, run it under a budget:"
    return Advice(headline, why, step, budget=budget_for(failure), notes=notes)


def _for_taken_gpu(failure: Failure, headline: str) -> Advice:
    if (failure.own_outside or 0) > (failure.outside or 0) / 2:
        return Advice(
            headline,
            "Most of the GPU is held by this same process, but not by PyTorch. TensorFlow and JAX "
            f"take nearly all of it when they start. {CANNOT}: it cannot free their memory.",
            "Find the other library and keep it off the GPU, or set the environment variables "
            "TF_FORCE_GPU_ALLOW_GROWTH=true and XLA_PYTHON_CLIENT_PREALLOCATE=false.",
        )
    return Advice(
        headline,
        "Over half of the GPU was taken by something else: another job, an old notebook kernel, "
        f"or every rank using GPU 0. {CANNOT}: it cannot free another process's memory.",
        "See what holds the GPU, then stop it or choose another GPU:",
        typed={"HIP": "rocm-smi --showpids", "XPU": "xpu-smi ps"}.get(
            failure.backend or "", "nvidia-smi"
        ),
    )


def _device_reason(failure: Failure, diagnosis: Diagnosis) -> str:
    if diagnosis.cause == "fragmentation":
        return (
            "Fragmentation. The allocator had enough idle memory in all, but in pieces too small "
            "for this request."
        )
    if cap_binds(failure):
        return (
            "The step needs more than the cap on this process (set_per_process_memory_fraction). "
            "The GPU itself had room, so raising the cap may be enough."
        )
    if diagnosis.cause == "step_too_large":
        return "The step needs more memory than the device has."
    if failure.backend in _WITHOUT_BUDGETS and failure.capacity is None:
        return "The log has too few figures to be sure. Usually the step is too large."
    if failure.outside and failure.capacity:
        return (
            f"Probably the step is too large, but {failure.outside / failure.capacity:.0%} of the "
            "GPU was in use elsewhere: by the desktop, another process or the CUDA context."
        )
    return (
        "The log has too few figures to be sure. Usually the step is too large; nvidia-smi shows "
        "whether another process holds the GPU."
    )


def _device_notes(found: ScanResult, diagnosis: Diagnosis) -> tuple[str, ...]:
    failure, notes = found.failure, []
    requested, capacity = failure.requested, failure.capacity
    if diagnosis.cause != "fragmentation" and requested is not None:
        if requested < (capacity / 20 if capacity else 128 << 20):
            notes.append("The request is small: it was the last straw, not the cause.")
        elif capacity and requested > 4 * capacity and failure.backend != "TPU":
            notes.append(
                "This one tensor is many times the size of the GPU. Check its shape for an "
                "accidental broadcast or an oversized input."
            )
    if failure.backend == "CUDA" and capacity and (failure.held or 0) > capacity:
        notes.append("More was held than the GPU has: Windows lent it host memory, which is slow.")
    if failure.framework == "pytorch" and found.site.in_evaluation:
        notes.append("It failed during evaluation. Check that this runs under torch.no_grad().")
    elif failure.framework == "pytorch" and diagnosis.cause != "fragmentation":
        notes.append(
            "One message cannot rule out a leak. If many steps passed first, look for a loss kept "
            "without .item(), validation without torch.no_grad(), or one unusually large input."
        )
    for tool in found.tools:
        note = TOOL_NOTES.get((tool, failure.framework)) or TOOL_NOTES.get((tool, None))
        if note:
            notes.append(note)
    return tuple(notes)


def _with_command(advice: Advice, budget: str, found: ScanResult) -> Advice:
    if found.site.in_notebook:
        note = "Restart the kernel first, to free the failed step. Then indent the loop under that."
        tile = f', tile="{advice.tile}"' if advice.tile else ""
        typed = f'with fullres.budget("{budget}"{tile}):'
        return replace(advice, typed=typed, notes=(note, *advice.notes))
    tile = f" --tile {advice.tile}" if advice.tile else ""
    command = command_for(found.site, f"--budget {budget}{tile}")
    note = "Add the program's own arguments at the end."
    if command.endswith(PLACEHOLDER):
        note = f"In place of {PLACEHOLDER}, put the script or -m module, with its arguments."
    if found.has_ranks:
        note += " Under torchrun, keep its options and put -m before fullres."
    return replace(advice, typed=command, command=command, notes=(note, *advice.notes))
