"""Reads TensorFlow's and XLA's logs of GPU memory reserved, and of failed allocations.

They retry a failed request at ever smaller sizes, so all the failures in a text are one death.
"""

import re
from itertools import takewhile

from memwhy.model.pasted import Death
from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.sizes import size_patterns, sizes_in
from memwhy.pasted.text import Block, squeeze

_CREATED = re.compile(
    r"Created (?:TensorFlow )?device \(?\S*GPU:(\d{1,4}) with (\d{1,9}) MB"
    r"(?:.*?((?:name: [^,]*, )?pci bus id: [\w:.]+))?"
)
_REFUSED = re.compile(
    r"(?i)Allocator \(\w+\) ran out of memory|from device: CUDA_ERROR_OUT_OF_MEMORY"
    r"|OOM when allocating tensor|ResourceExhaustedError.*(?:OOM|allocate memory)"
    r"|RESOURCE.EXHAUSTED:.*(?:out of memory|(?:failed|attempting) to allocate)"
)
_FIGURES = size_patterns(
    asked=r"to allocate (?:request for )?@|out of memory allocating @",
    limit=r"^(?:.*\] )?Limit: @$|used \S+ of @ hbm",
    used=r"^(?:.*\] )?InUse: @$|used @ of \S+ hbm",
    program=r"^total allocation: @",
)
# The allocator's dump and XLA's list of buffers have sizes that must not be read as a process's.
_DUMP = re.compile(
    r"bfc_allocator\.cc|^(?:Max\w+|NumAllocs|Size): \d|(?:allocat|fragmentat)ion: \d"
)
_ON_CPU = re.compile(r"device:CPU|allocator \(?(?:mkl)?cpu|host_bfc|memory allocating \d", re.I)
_XLA = re.compile(
    r"(?i)(?:xla|jax)RuntimeError|pjrt|while trying|memory allocating|request for|attempting"
)
_PID = re.compile(r"\bpid=(\d{1,9})")
# A process that got under this share of an earlier process's reservation was starved by it.
STARVED_SHARE = 0.5


@reader(Phase.MESSAGE, "mb memory", "out of memory", "cuda_error_out", "oom when", "exhausted")
def read(block: Block, parsed: Parsed) -> None:
    grants: list[tuple[int, str, str, str]] = []  # the size, the pid, the GPU's number and its id
    refusals, sizes = list[str](), dict[str, int]()
    for line in block:
        found = sizes_in(line.whole, _FIGURES) if refusals or _REFUSED.search(line.whole) else {}
        wrapped = squeeze(" ".join(line.ahead(2))) if "Created" in line.raw else ""
        if created := _CREATED.search(wrapped):
            pid = "".join(_PID.findall(line.whole)[:1])
            grants.append((int(created[2]) << 20, pid, created[1], created[3] or created[1]))
        elif _REFUSED.search(line.whole) and "not a failure" not in line.whole:
            refusals.append(line.whole)
        elif not (_DUMP.search(line.whole) or found.keys() - {"asked"}):
            continue
        sizes = found | sizes if refusals else sizes
        line.take()
    errors_text = " ".join(refusals)
    refused = _PID.findall(errors_text)
    own = min([each for each in grants if each[1] in refused] or grants, default=(0, "", "", ""))
    earlier = takewhile(lambda each: each != own, grants)
    most = max([own, *(each for each in earlier if each[3] == own[3])])
    if own[0] < STARVED_SHARE * most[0]:
        sizes["taken"] = most[0]
    elif grants and not refusals:
        parsed.instance("tensorflow", None, label="TensorFlow")
        parsed.remarks["preallocated_bytes"] = max(grants)[0]
    if not refusals and "taken" not in sizes:
        return
    sizes |= {"refusals": len(refusals), "driver": "CUDA_ERROR" in errors_text}
    number = own[2] or "".join(re.findall(r"GPU[:_](\d{1,4})", errors_text)[:1])
    death = Death(
        "xla" if _XLA.search(errors_text) and not grants else "tensorflow",
        "host" if refusals and all(map(_ON_CPU.search, refusals)) else "gpu",
        *(own[0] or sizes.get("limit"), sizes.get("used"), sizes.get("asked")),
        parts=sizes,
        place="the TPU" if block.has("0g hbm", "xla:tpu") else f"GPU {number}" if number else "",
        subject="".join(re.findall(r"tensor (?:with|of) shape ?\[[\d,]+\]", errors_text)[:1]),
    )
    pid = own[1] or "".join(refused[:1])
    parsed.kill(death, f"process {pid}" if pid else "the job")
