"""Where memory was allocated."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from operator import attrgetter

# Code that a compiler put into the user's binary, but that the user did not write.
_TOOLCHAIN_FILE = re.compile(
    r"^/usr/(local/)?(include|lib)/|/include/c\+\+/|^/rustc/|/\.cargo/|/rustlib/"
)
_TOOLCHAIN_FUNCTION = re.compile(
    r"(\S+ )?<?(std|__gnu_cxx|alloc|core|hashbrown)::|operator new|(__rustc::)?__r(ust|dl)_|_start$"
)
# Private functions, and what decorators call their wrappers.
_INNER = re.compile(r"_(?!_init__)|<|\w*(wrap|decorat)|(inner|helper|f|fn|func)(_\w+)?$")
_INNER_FILE = re.compile(r"/_src/|/\w*(traceback|decorator|deprecat)\w*\.py$")
FOREIGN_CALL = re.compile(r"/(libffi|_ctypes|_cffi_backend)[-.][^/]*$")
CUDA_LIBRARY = re.compile(
    r"/lib(cuda|cudart|cublas|cublasLt|cudnn\w*|cufft|curand|cusolver|cusparse|cusparseLt|cupti"
    r"|nccl|nvrtc|nvJitLink|nvinfer\w*|nvidia-[\w-]+)[-.][^/]*$"
)


@dataclass(frozen=True, slots=True)
class Frame:
    function: str | None = None
    file: str | None = None
    line: int | None = None
    library: str | None = None  # the ELF file; None for a Python frame
    address: int | None = None
    origin: str = "system"  # user, package, standard, generated, interpreter, runtime or system
    package: str | None = None
    version: str | None = None
    source: str | None = None
    is_outdated: bool = False  # its file changed after its process started
    is_looped: bool | None = None  # whether the line is inside a loop; None if that is unknown
    class_name: str | None = None  # of a package's method

    @property
    def is_python(self) -> bool:
        return self.library is None and self.file is not None

    @property
    def is_public(self) -> bool:
        """Whether it is a package's Python function that its users would know by name."""
        is_named = (
            self.is_python and self.origin == "package" and not _INNER.match(self.function or "_")
        )
        return is_named and not _INNER_FILE.search(self.file or "")

    @property
    def is_plumbing(self) -> bool:
        """It passes requests on, and says nothing of who made them."""
        return (
            self.origin in ("interpreter", "runtime")
            or not (self.library or self.file)
            or (not self.is_python and bool(_TOOLCHAIN_FILE.search(self.file or "")))
            or (not self.is_python and bool(_TOOLCHAIN_FUNCTION.match(self.function or "")))
        )


@dataclass(frozen=True, eq=False)
class Site:
    """One stack, innermost frame first, or a named region of the address space."""

    kind: str
    stack: tuple[Frame, ...] = ()
    is_folded: bool = False
    name: str | None = None  # an object's type, or a region's name
    block_bytes: int | None = None
    is_delegated: bool = False  # a pool's stack, followed by that of the thread that waited for it
    has_several_sizes: bool = False  # `block_bytes` is only one of them

    @cached_property
    def caller(self) -> Frame | None:
        """The innermost frame of the user's own code. Their Python comes before their C."""
        python = [frame for frame in self.stack if frame.is_python]
        own = [frame for frame in python if frame.origin == "user"]
        if not own and python and python[-1].origin == "generated":  # python -c
            own = [frame for frame in python if frame.file == python[-1].file]
        own = own or [
            frame
            for frame in self.stack
            if frame.origin == "user" and not frame.is_plumbing and (frame.file or frame.function)
        ]
        return own[0] if own else None

    @property
    def is_on_device(self) -> bool:
        """The kinds of GPU memory end in a device's number."""
        return ":" in self.kind

    @cached_property
    def is_import(self) -> bool:
        """Whether the caller's line was importing a module, which is done only once."""
        below = takewhile(lambda frame: frame is not self.caller, self.stack)
        source = self.caller.source if self.caller else None
        return any((frame.file or "").startswith("<frozen importlib") for frame in below) or (
            (source or "").startswith(("import ", "from "))
        )

    @cached_property
    def imported(self) -> Frame | None:
        """Of the package that an import loads, the frame that is nearest to the caller's line."""
        below = [*takewhile(lambda frame: frame is not self.caller, self.stack)]
        return next((frame for frame in reversed(below) if frame.package and frame.is_python), None)

    @cached_property
    def is_under_import(self) -> bool:
        """Whether any of its stack is an import, so that the user's line may be a module's body."""
        return any((frame.file or "").startswith("<frozen importlib") for frame in self.stack)

    @cached_property
    def is_python(self) -> bool:
        return any(frame.is_python for frame in self.stack)

    @cached_property
    def call_path(self) -> tuple[Frame, ...]:
        """The frames from its place outwards, by which one use of a line differs from another."""
        start = self.stack.index(self.place) if self.place else 0
        return tuple(frame for frame in self.stack[start:] if not frame.is_plumbing)

    @cached_property
    def is_straight_line(self) -> bool:
        """Whether the user's script reaches the caller's line once: through no loop, recursion or
        library. What that line calls may still loop."""
        path = [frame for frame in self.call_path if frame.is_python and frame.origin != "standard"]
        is_direct = all(frame.is_looped is False for frame in self.call_path[: len(path)])
        is_from_top = [frame.function for frame in path[-1:]] == ["<module>"]
        return is_direct and is_from_top and len(set(path)) == len(path)

    @cached_property
    def owner(self) -> Frame | None:
        """The innermost frame of an installed package. One that only called the user's code, as
        a thread pool does, has no part in what that code allocates."""
        below = takewhile(lambda frame: frame is not self.caller, self.stack)
        return next((frame for frame in below if frame.package), None)

    @cached_property
    def is_inferred(self) -> bool:
        """Whether its line only ran while a library's own pool filled. The recorder gives such a
        site no frame of a call that mapped the pool."""
        return self.kind == "reservation" and self.is_python and not self.stack[0].library

    @cached_property
    def public_calls(self) -> tuple[Frame, ...]:
        """The library's Python function that the caller's line called, and after it the innermost
        public method of the same class. In a pool, that is of any class of the same package."""
        below = [*takewhile(lambda frame: frame is not self.caller, self.stack)][::-1]
        public = [] if self.is_import else [frame for frame in below if frame.is_public]
        kin = attrgetter("package" if self.is_delegated else "class_name")
        alike = [x for x in public if x.class_name and kin(x) == kin(public[0])]
        return (
            *public[:1],
            *(
                x
                for x in alike[-1:]
                if x.function != public[0].function or x.class_name != public[0].class_name
            ),
        )

    @cached_property
    def cuda_call(self) -> Frame | None:
        """The call by which the stack enters CUDA. What lies below it is stripped."""
        inside = [frame for frame in self.stack if CUDA_LIBRARY.search(frame.library or "")]
        return inside[-1] if inside else None

    @cached_property
    def place(self) -> Frame | None:
        """What a person would call the place of the allocation: their line, if there is one."""
        python = (frame for frame in self.stack if frame.is_python and frame.origin == "package")
        others = (frame for frame in self.stack if not frame.is_plumbing)
        return self.caller or next(python, None) or next(others, None)
