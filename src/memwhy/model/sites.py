"""Allocation sites: the stacks that allocated memory, and the frames that matter to a user."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from operator import attrgetter

# Code that a compiler put into the user's binary, but that the user did not write.
_TOOLCHAIN_FILE = re.compile(
    r"/cuda_runtime\.h$|^/usr/(local/)?(include|lib)/|/include/c\+\+/|^/rustc/|/\.cargo/|/rustlib/"
)
_TOOLCHAIN_FUNCTION = re.compile(
    r"(\S+ )?<?(std|__gnu_cxx|alloc|core|hashbrown)::|operator new|(__rustc::)?__r(ust|dl)_|_start$"
)
# Functions that a package's users would not know: private ones, and decorators' wrappers.
_INTERNAL_FUNCTION = re.compile(
    r"_(?!_init__)|<|\w*(wrap|decorat)|(inner|helper|f|fn|func)(_\w+)?$"
)
_INTERNAL_FILE = re.compile(r"/_src/|/\w*(traceback|decorator|deprecat)\w*\.py$")
FOREIGN_CALL = re.compile(r"/(libffi|_ctypes|_cffi_backend)[-.][^/]*$")
CUDA_LIBRARY = re.compile(
    r"/lib(cuda|cudart|cublas|cublasLt|cudnn\w*|cufft|curand|cusolver|cusparse|cusparseLt|cupti"
    r"|nccl|nvrtc|nvJitLink|nvinfer\w*|nvidia-[\w-]+)[-.][^/]*$"
)


@dataclass(frozen=True, slots=True)
class Frame:
    """One Python or native stack frame. `origin` says whose code it is."""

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
            self.is_python
            and self.origin == "package"
            and not _INTERNAL_FUNCTION.match(self.function or "_")
        )
        return is_named and not _INTERNAL_FILE.search(self.file or "")

    @property
    def is_plumbing(self) -> bool:
        """Whether the frame only passes an allocation on, as the interpreter or the STL does."""
        return (
            self.origin in ("interpreter", "runtime")
            or not (self.library or self.file)
            or (not self.is_python and bool(_TOOLCHAIN_FILE.search(self.file or "")))
            or (not self.is_python and bool(_TOOLCHAIN_FUNCTION.match(self.function or "")))
        )


@dataclass(frozen=True, eq=False)
class Site:
    """One stack, innermost frame first, or a named region of the address space.

    Sites compare by identity. One that `is_folded` stands for several small stacks, and has only
    the frames that they share.
    """

    kind: str
    stack: tuple[Frame, ...] = ()
    is_folded: bool = False
    name: str | None = None  # an object's type, or a region's name
    block_bytes: int | None = None
    is_delegated: bool = False  # a pool worker's stack, followed by that of the thread that waited
    has_several_sizes: bool = False  # `block_bytes` is only one of them

    @cached_property
    def caller(self) -> Frame | None:
        """The innermost frame of the user's own code. Python frames are preferred to native."""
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
        """Whether this is GPU memory, whose kinds end in a device's index, as "tensor:0"."""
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
        """For an import, the imported package's frame that is nearest to the caller's line."""
        below = [*takewhile(lambda frame: frame is not self.caller, self.stack)]
        return next((frame for frame in reversed(below) if frame.package and frame.is_python), None)

    @cached_property
    def is_under_import(self) -> bool:
        """Whether any frame is an import, so the user's line may be in a module's body."""
        return any((frame.file or "").startswith("<frozen importlib") for frame in self.stack)

    @cached_property
    def is_python(self) -> bool:
        return any(frame.is_python for frame in self.stack)

    @cached_property
    def call_path(self) -> tuple[Frame, ...]:
        """The frames from `place` outwards, which tell different calls of one line apart."""
        start = self.stack.index(self.place) if self.place else 0
        return tuple(frame for frame in self.stack[start:] if not frame.is_plumbing)

    @cached_property
    def is_straight_line(self) -> bool:
        """Whether the script reaches the caller's line only once.

        That is so if no loop, recursion or library leads to it. The code that the line calls may
        still loop.
        """
        path = [frame for frame in self.call_path if frame.is_python and frame.origin != "standard"]
        is_direct = all(frame.is_looped is False for frame in self.call_path[: len(path)])
        is_from_top = [frame.function for frame in path[-1:]] == ["<module>"]
        return is_direct and is_from_top and len(set(path)) == len(path)

    @cached_property
    def owner(self) -> Frame | None:
        """The innermost frame of an installed package beneath the caller's line.

        A package that only called the user's code, as a thread pool does, is not responsible for
        it.
        """
        below = takewhile(lambda frame: frame is not self.caller, self.stack)
        return next((frame for frame in below if frame.package), None)

    @cached_property
    def is_inferred(self) -> bool:
        """Whether the line made no traced call, and only ran while a library's pool filled.

        The recorder marks such a site by leaving out the native frames of the call that mapped the
        pool.
        """
        return self.kind == "reservation" and self.is_python and not self.stack[0].library

    @cached_property
    def public_calls(self) -> tuple[Frame, ...]:
        """Up to two frames that say which library call allocated.

        The first is the public function that the caller's line called. The second is the innermost
        public method of the same class or, for a pool worker's stack, of any class in the same
        package.
        """
        below = [*takewhile(lambda frame: frame is not self.caller, self.stack)][::-1]
        public = [] if self.is_import else [frame for frame in below if frame.is_public]
        scope_of = attrgetter("package" if self.is_delegated else "class_name")
        methods = [x for x in public if x.class_name and scope_of(x) == scope_of(public[0])]
        return (
            *public[:1],
            *(
                x
                for x in methods[-1:]
                if x.function != public[0].function or x.class_name != public[0].class_name
            ),
        )

    @cached_property
    def cuda_call(self) -> Frame | None:
        """The frame at which the stack enters CUDA, whose libraries are stripped beneath it."""
        inside = [frame for frame in self.stack if CUDA_LIBRARY.search(frame.library or "")]
        return inside[-1] if inside else None

    @cached_property
    def place(self) -> Frame | None:
        """The frame to show as the allocation's location: the user's line, if there is one."""
        python = (frame for frame in self.stack if frame.is_python and frame.origin == "package")
        others = (frame for frame in self.stack if not frame.is_plumbing)
        return self.caller or next(python, None) or next(others, None)
