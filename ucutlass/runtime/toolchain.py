"""Finds nvcc and CUTLASS, and builds CUDA sources into a content-addressed cache."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ucutlass.errors import SetupError, UcutlassError
from ucutlass.runtime.batching import ENTRY_POINTS, LAUNCHERS, blamed, in_groups, joined, own_ptx
from ucutlass.runtime.cache import cache_root, is_built, publish, scratch_folder, start_shell, use_entry
from ucutlass.runtime.inlining import inline_epilogue, precompiled_kernel
from ucutlass.runtime.plan import DEFAULT_ARCH, Source, arch_define, code_lines, keeps_ptx

LANGUAGE_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr")
# A build that runs out of CPU time is the source's fault. One that runs out of wall time is the machine's.
BUILD_LIMIT_S, BUILD_CPU_S = 900, 600
# nvcc peaks at over 3 GiB on a CUTLASS GEMM.
BUILD_BYTES = 4 * 2**30
KERNELS_PER_BATCH = 8
BYTES_PER_BATCHED_KERNEL = 2**30
USUAL_TOOLKIT = Path("/usr/local/cuda")
# Some of nvcc's tools ignore a failed write, and the next tool then reports an error in the file.
LEAST_FREE_BYTES = 2**24
OUT_OF_RESOURCES = re.compile(
    r"^(?!\s).*(killed|terminated$|signal (9|15|25)\b|file size limit|file too large|no space left"
    r"|quota exceeded|input/output error|read-only file|too many open files|cannot fork|: not found$"
    r"|temporarily unavailable|out of memory|not allocate|bad_alloc|memory (exhausted|allocation)"
    r"|failed to map).*",
    re.IGNORECASE | re.MULTILINE,
)


class BuildError(UcutlassError):
    """nvcc refused a source. `in_source` says that its error points at a line of that source."""

    in_source = False


def package_folders(name: str) -> list[Path]:
    """The folders of an installed package, without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def nvcc_candidates() -> Iterator[str]:
    yield "nvcc"
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    homes += [home for root in package_folders("nvidia") for home in sorted(root.glob("cu[0-9][0-9]"))]
    yield from (str(home / "bin" / "nvcc") for home in homes)
    # cuda.pathfinder finds conda's toolkit and the dynamic loader's. model.py may run without that package.
    with contextlib.suppress(ImportError, AttributeError, OSError):
        yield importlib.import_module("cuda.pathfinder").find_nvidia_binary_utility("nvcc") or "nvcc"
    yield str(USUAL_TOOLKIT / "bin" / "nvcc")


def find_nvcc() -> Path:
    """UCUTLASS_NVCC if set, else the first of the candidates that exists."""
    chosen = os.environ.get("UCUTLASS_NVCC")
    for candidate in [chosen] if chosen else nvcc_candidates():
        found = shutil.which(candidate)
        if found:
            return Path(found).absolute()
    raise SetupError(
        f"nvcc was not found at {chosen} (UCUTLASS_NVCC)" if chosen else "nvcc was not found",
        "put the CUDA toolkit's bin folder on PATH, or run: "
        "pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'",
    )


def find_cutlass() -> Path:
    """The folder that holds include/cutlass: UCUTLASS_CUTLASS if set, else the nvidia-cutlass wheel."""
    chosen = os.environ.get("UCUTLASS_CUTLASS")
    roots = [Path(chosen)] if chosen else [root / "source" for root in package_folders("cutlass_library")]
    for root in roots:
        if (root / "include" / "cutlass" / "version.h").is_file():
            return root.absolute()
    raise SetupError(
        "the CUTLASS headers were not found" + (f" in {chosen} (UCUTLASS_CUTLASS)" if chosen else ""),
        "run: pip install 'nvidia-cutlass==4.2.*', or set UCUTLASS_CUTLASS to a CUTLASS 4.2 checkout",
    )


def tool_version(tool: str) -> str:
    if not shutil.which(tool):
        raise SetupError(f"{tool} was not found, and nvcc needs it", "install g++ (apt-get install g++)")
    run = subprocess.run([tool, "--version"], capture_output=True, text=True, errors="replace", check=False)
    if run.returncode:
        raise SetupError(f"{tool} --version failed: {run.stderr.strip()[:300]}", "repair or reinstall it")
    return run.stdout


@functools.cache
def toolchain_digest(nvcc: Path, cutlass: Path) -> str:
    flags = " ".join(nvcc_flags(Source("")))
    digest = hashlib.sha256((tool_version(str(nvcc)) + tool_version("g++") + flags).encode())
    for header in sorted((cutlass / "include").rglob("*.*")):
        if header.is_file():
            digest.update(header.read_bytes())
    return digest.hexdigest()


def included(source: str, headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that a source includes, directly or not."""
    found: dict[str, str] = {}
    for name in re.findall(r'include "(.*)"', source):
        if name in headers:
            found |= {**included(headers[name], headers), name: headers[name]}
    return found


def virtual_arch(arch: str) -> str:
    return arch.replace("sm_", "compute_")


def nvcc_flags(source: Source) -> list[str]:
    virtual = virtual_arch(source.arch)
    code = f"[{source.arch},{virtual}]" if keeps_ptx(source.arch) else source.arch
    gencode = f"-gencode=arch={virtual},code={code}"
    return [*LANGUAGE_FLAGS, gencode, "-Xcompiler=-fPIC", "-Xptxas=-v", *source.flags]


def cache_folder(source: Source, headers: Mapping[str, str]) -> Path:
    texts = sorted({**included(source.code, headers), "kernel.cu": source.code}.items())
    code = [(name, code_lines(text)) for name, text in texts]
    key: tuple[object, ...] = (
        toolchain_digest(find_nvcc(), find_cutlass()),
        code,
        not precompiled_kernel(source),
    )
    # The digest holds the default flags, and generated code states its architecture.
    if source.flags or arch_define(source.arch) not in source.code:
        key += (source.arch, source.flags)
    return cache_root() / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def nvcc_command(*arguments: str) -> str:
    cutlass = find_cutlass()
    includes = [f"-I{cutlass / 'include'}", f"-I{cutlass / 'tools' / 'util' / 'include'}"]
    return shlex.join([str(find_nvcc()), *includes, *arguments])


def link_command() -> str:
    # The wheels keep their libraries in lib, where nvcc does not look.
    libraries = f"-L{find_nvcc().parent.parent / 'lib'}"
    return nvcc_command("-shared", "--no-device-link", libraries, "kernel.o", "-o", "kernel.so")


def assemble_command(source: Source, host: Path, *renames: str) -> str:
    """Makes kernel.o and kernel.so from the `host` object file, with kernel.ptx as its device code."""
    ptxas = nvcc_command(*nvcc_flags(source), "-fatbin", "kernel.ptx", "-o", "steps/gpu")
    swap = shlex.join(["objcopy", "--update-section=.nv_fatbin=steps/gpu", *renames, str(host), "kernel.o"])
    return f"{ptxas} && {swap} && {link_command()}"


def write_sources(scratch: Path, sources: Mapping[str, str], headers: Mapping[str, str]) -> None:
    (scratch / "steps").mkdir(parents=True)
    for name, text in {**included("".join(sources.values()), headers), **sources}.items():
        (scratch / name).write_text(text, encoding="utf-8")


# A recipe gives one command after another, each with the folder to run it in, and goes on when that one has
# succeeded. It leaves each source's build in a folder under `scratch` that is named by the source's position.
Recipe = Iterator[tuple[Path, str]]


def ptx_command(source: Source, file: str, output: str) -> str:
    # Warnings are off, since any kernel of a batch that the log names is taken to have failed.
    flags = [*LANGUAGE_FLAGS, f"-arch={virtual_arch(source.arch)}", *source.flags]
    return nvcc_command(*flags, "-w", "-ptx", file, "-o", output)


def whole_recipe(scratch: Path, source: Source, headers: Mapping[str, str]) -> Recipe:
    write_sources(scratch / "0", {"kernel.cu": source.code}, headers)
    nvcc = nvcc_command(
        *nvcc_flags(source), "--keep", "--keep-dir=steps", "-c", "kernel.cu", "-o", "kernel.o"
    )
    # At its highest level, ptxas 13.0 can fail to allocate under setmaxnreg, although the registers suffice.
    nvcc = f"{{ {nvcc} || {{ grep -q C7600 build.log && {nvcc} -Xptxas=-O2; }}; }}"
    yield scratch / "0", f"{nvcc} && mv steps/kernel.ptx . && {link_command()}"


def inlining_recipe(scratch: Path, source: Source, precompiled: Path, headers: Mapping[str, str]) -> Recipe:
    own = scratch / "0"
    write_sources(own, {"kernel.cu": source.code, "alone.cu": source.epilogue_alone}, headers)
    yield own, ptx_command(source, "alone.cu", "steps/alone.ptx")
    texts = [
        path.read_text(encoding="utf-8") for path in (precompiled / "kernel.ptx", own / "steps/alone.ptx")
    ]
    (own / "kernel.ptx").write_text(inline_epilogue(*texts), encoding="utf-8")
    yield own, assemble_command(source, precompiled / "kernel.o")


def batch_recipe(scratch: Path, sources: Sequence[Source], headers: Mapping[str, str]) -> Recipe:
    shared, batch = scratch / "shared", joined([source.code for source in sources])
    write_sources(shared, {"shells.cu": batch, "launchers.cu": LAUNCHERS}, headers)
    device = ptx_command(sources[0], "shells.cu", "shells.ptx")
    host = nvcc_command(*nvcc_flags(sources[0]), "-w", "-c", "launchers.cu", "-o", "launchers.o")
    yield shared, f"{host} & {device}; status=$?; wait $! && exit $status"
    ptx = (shared / "shells.ptx").read_text(encoding="utf-8")
    for number, source in enumerate(sources):
        own = scratch / str(number)
        write_sources(own, {"kernel.cu": source.code, "kernel.ptx": own_ptx(ptx, number)}, headers)
        renames = [f"--redefine-sym={name}_{number}={name}" for name in ENTRY_POINTS]
        yield own, assemble_command(source, shared / "launchers.o", *renames)


class Job(NamedTuple):
    """A recipe under way, with its latest command."""

    sources: Sequence[Source]
    scratch: Path
    recipe: Recipe
    folder: Path
    process: subprocess.Popen[bytes]
    started: float


def start_build(folder: Path, command: str) -> "subprocess.Popen[bytes]":
    script = f"""exec 3<&0 </dev/null; ulimit -c 0; ulimit -S -t {BUILD_CPU_S} 2>/dev/null
(read _ <&3; kill -s KILL 0) & watcher=$!
({command}); status=$?
exec 2>/dev/null; kill -s KILL $watcher; wait $watcher; exit $status"""
    with (folder / "build.log").open("ab") as log:
        return start_shell(script, folder, log)


def stop_build(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def describe_failure(job: Job) -> UcutlassError:
    """A SetupError if the machine has stopped the compiler, so that another try may succeed."""
    log = (job.folder / "build.log").read_text(encoding="utf-8", errors="replace")
    lines, status = log.splitlines(), job.process.returncode
    errors = [line for line in lines if "error" in line or "fatal" in line] or lines[-3:]
    said = "\n".join(line[:400] for line in errors[:3])
    if status == 128 + signal.SIGXCPU or re.search(r"signal 24\b|CPU time limit", log):
        said = f"it did not finish in {BUILD_CPU_S} s of CPU time"
    elif shutil.disk_usage(job.folder).free < LEAST_FREE_BYTES:
        return SetupError(
            f"the disk of {cache_root()} is full", "make room, or point UCUTLASS_CACHE elsewhere"
        )
    elif (sign := OUT_OF_RESOURCES.search(log)) or status < 0 or not said:
        cause = sign[0][:400] if sign else "it was killed, or made no progress"
        hint = f"nvcc needs {BUILD_BYTES >> 30} GiB of memory, and room in {cache_root()}; then try again"
        return SetupError(f"the machine stopped nvcc: {cause}", hint)
    error = BuildError(f"nvcc failed: {said}", "run `ucutlass-agent doctor` to check the toolchain")
    error.in_source = bool(re.search(r"\.cu[(:]\d+\S* (fatal )?error", said))
    return error


def recipe_for(scratch: Path, sources: Sequence[Source], headers: Mapping[str, str]) -> Recipe:
    if sources[0].is_precompiled:
        return batch_recipe(scratch, sources, headers)
    if precompiled := precompiled_kernel(sources[0]):
        return inlining_recipe(scratch, sources[0], cache_folder(precompiled, headers), headers)
    return whole_recipe(scratch, sources[0], headers)


def regrouped(job: Job) -> list[Sequence[Source]]:
    """Splits a failed batch: each kernel that may be at fault is retried alone, and the others together."""
    log = (job.folder / "build.log").read_text(encoding="utf-8", errors="replace")
    numbers = {n for n in range(len(job.sources)) if job.folder == job.scratch / str(n)} or blamed(log)
    suspects = [source for number, source in enumerate(job.sources) if number in numbers] or job.sources
    others = [source for source in job.sources if source not in suspects]
    return [group for group in (*([source] for source in suspects), others) if group]


def run_builds(root: Path, sources: Sequence[Source], headers: Mapping[str, str]) -> list[UcutlassError]:
    """Builds the sources into the cache, and returns an error for each one that fails."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    slots = max(1, min(len(os.sched_getaffinity(0)), memory // BUILD_BYTES))
    most = min(KERNELS_PER_BATCH, 1 + max(0, memory // slots - BUILD_BYTES) // BYTES_PER_BATCHED_KERNEL)
    # Builds are taken from the end of the list, so the slow batches start first.
    waiting: list[Sequence[Source]] = [[source] for source in sources if not source.is_precompiled]
    waiting += in_groups([source for source in sources if source.is_precompiled], slots, most)
    running: list[Job] = []
    failures = []
    with contextlib.ExitStack() as cleanup:

        def advance(group: Sequence[Source], scratch: Path, recipe: Recipe) -> None:
            if step := next(recipe, None):
                running.append(Job(group, scratch, recipe, step[0], start_build(*step), time.monotonic()))
                cleanup.callback(stop_build, running[-1].process)
                return
            for number, source in enumerate(group):
                own = scratch / str(number)
                shutil.rmtree(own / "steps")
                if is_built(own):
                    publish(own, cache_folder(source, headers))

        while waiting or running:
            while waiting and len(running) < slots:
                group, scratch = waiting.pop(), Path(tempfile.mkdtemp(dir=root))
                advance(group, scratch, recipe_for(scratch, group, headers))
            time.sleep(0.02)
            for job in list(running):
                if time.monotonic() - job.started > BUILD_LIMIT_S * len(job.sources):
                    stop_build(job.process)
                if job.process.poll() is None:
                    continue
                running.remove(job)
                stop_build(job.process)
                if not job.process.returncode:
                    advance(job.sources, job.scratch, job.recipe)
                elif len(job.sources) > 1:
                    waiting += regrouped(job)
                else:
                    failures.append(describe_failure(job))
    return failures


def build_all(sources: Sequence[Source], headers: Mapping[str, str]) -> list[Path]:
    """Builds in parallel what the cache lacks. Each folder holds kernel.so, kernel.o and kernel.ptx.

    If a source fails, the others are still built. A fault of the machine is a SetupError.
    """

    def lacking(wanted: Sequence[Source]) -> list[Source]:
        by_folder = {cache_folder(source, headers): source for source in wanted}
        return [source for folder, source in by_folder.items() if not use_entry(folder)]

    folders = [cache_folder(source, headers) for source in sources]
    missing = [source for folder, source in zip(folders, sources, strict=True) if not use_entry(folder)]
    if not missing:
        return folders
    with scratch_folder() as root:
        failures = run_builds(
            root, lacking([precompiled_kernel(source) or source for source in missing]), headers
        )
        ready = [source for source in missing if (base := precompiled_kernel(source)) and not lacking([base])]
        failures += run_builds(root, lacking(ready), headers)
        if stopped := [failure for failure in failures if isinstance(failure, SetupError)]:
            raise stopped[0]
        # An error outside the source may mean a broken toolchain, which would fail on an empty kernel too.
        is_doubtful = any(isinstance(first, BuildError) and not first.in_source for first in failures[:1])
        if is_doubtful and (broken := run_builds(root, [Source("__global__ void empty() {}")], {})):
            raise SetupError(f"not even an empty kernel builds: {broken[0].message}", broken[0].hint)
        if failures:
            raise failures[0]
        if lacking(missing):
            raise OSError("a build was not written whole")
    return folders


def build(source: str, arch: str = DEFAULT_ARCH) -> Path:
    """Builds C++ that includes none of our headers."""
    return build_all([Source(source, arch)], {})[0]
