"""Host memory: NumPy, Python, the Linux kernel, Windows, schedulers and shells."""

from ..failure import Failure, Kind, Weight
from .registry import DTYPE, SHAPE, SIZE, Hit, array_bytes, fixed, message, size_in, to_shape


@message(
    rf"Unable to allocate (?:{SIZE} for an)? array with shape \({SHAPE}\)"
    rf"(?:and data type {DTYPE})?"
)
def _numpy(hit: Hit) -> Failure:
    _, numbers, dtype = hit.match.groups()
    shape = to_shape(numbers)
    exact = array_bytes(shape, dtype) if dtype else None
    return Failure(
        Kind.ARRAY_TOO_LARGE,
        framework="numpy",
        requested=exact or size_in(hit.match[0], SIZE + "for"),
        shape=shape,
        dtype=dtype,
    )


@message(r"Killed process \d+ ,? (?:UID \d+,)? \(([^)]{0,32})\) (?=.{0,20}? total-vm)")
def _kernel(hit: Hit) -> Failure:
    in_group = "Memorycgroupoutofmemory" in hit.before(300)
    return Failure(
        Kind.JOB_LIMIT if in_group else Kind.KERNEL_KILL,
        framework="os",
        held=size_in(hit.onward(), rf"anon-rss: {SIZE}"),
        detail=hit.match[1],
    )


@message(r"WinError 1455", r"The paging file is too small", r"os error 1455")
@message(r"WinError 1450", r"WinError 8\]", r"exit code -1073741523")  # the last is 0xC000012D
def _commit_limit(hit: Hit) -> Failure:
    return Failure(Kind.COMMIT_LIMIT, framework=hit.framework() or "os")


fixed(
    Failure(Kind.JOB_LIMIT, framework="os"),
    r"Detected \d+ oom[_-]kill event",
    r"Exceeded (?:job|step) memory limit",
    r"exceeded memory limit \(\d+ > \d+\)",
    r"srun: error: [\w.-]{1,80}: tasks? [\d,-]*:? Out Of Memory",
    r"Reason: OOMKilled",
    r"\"OOMKilled\": true",
    r"TERM_MEMLIMIT",
    r"killed due to the node running low on memory",  # Ray
    r"session crashed after using all available RAM",  # Colab
)
fixed(
    Failure(Kind.KERNEL_KILL, Weight.LOGGED, "os"),
    r"invoked oom-killer",
    r"Out of memory: Kill(?:ed)? process",
)
fixed(
    Failure(Kind.KILLED, Weight.SYMPTOM, "os"),
    r"Killed(?<![A-Za-z]Killed)(?! ?(?!python|torchrun)\w)",
    by_line=True,
)
fixed(
    Failure(Kind.KILLED, Weight.SYMPTOM, "os"),
    r"exit (?:ed with)? (?:code|status)? :? (?:137|-9) (?!\d)",
    r"Signal 9 \(SIGKILL\)",
    r"with signal SIGKILL",
    r"with <Signals\.SIGKILL",
    r"SIGKILL\(-9\)",
)
fixed(Failure(Kind.BUS_ERROR, Weight.SYMPTOM, "os"), r"Bus error", r"Signal 7 \(SIGBUS\)")
