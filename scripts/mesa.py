"""Mesa's Vulkan drivers for AMD, Intel, Apple and NVIDIA, on a Debian machine with no GPU.

python scripts/mesa.py FOLDER                          installs them there, and nowhere else
python scripts/mesa.py FOLDER amd:navi31 PROGRAM ...   runs a binary, such as python, on one

A shim plays the kernel's driver. Devices report their real limits, and pipelines compile to real
machine code, which RADV_DEBUG=asm,cs or INTEL_DEBUG=cs prints. Nothing executes.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE, NEWER = "trixie", "trixie-backports"
PACKAGES = ("mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev", "python3-mako")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
LIBRARIES = "usr/lib/x86_64-linux-gnu"
# A target is one of these, a colon and a chip: the shim, the driver, and what takes the chip.
VENDORS = {
    "amd": ("amdgpu", "radeon", "AMDGPU_GPU_ID"),
    "intel": ("intel", "intel", "INTEL_STUB_GPU_PLATFORM"),
    "nv": ("nouveau", "nouveau", "NOUVEAU_CHIPSET"),
    "asahi": ("asahi", "asahi", None),
}

# Debian ships every shim but Intel's, which is built from these parts of Mesa's source.
SHIM_FOLDERS = ("include", "src/c11", "src/drm-shim", "src/intel", "src/util", "src/compiler")
SHIM_SOURCES = {
    "c11/impl": "threads_posix",
    "drm-shim": "device drm_shim",
    "intel/dev": "intel_device_info i915/intel_device_info",
    "intel/tools": "intel_noop_drm_shim",
    "util": "anon_file bitscan futex hash_table log os_file os_misc os_time ralloc set simple_mtx "
    "u_call_once u_debug u_process vma",
}
SHIM_DEFINES = (
    "_GNU_SOURCE NDEBUG MESA_DEBUG=0 USE_GCC_ATOMIC_BUILTINS HAVE_ENDIAN_H HAVE_SYSCONF=1 "
    "HAVE_FUNC_ATTRIBUTE_VISIBILITY HAVE_LINUX_FUTEX_H HAVE_MEMFD_CREATE HAVE_PTHREAD HAVE_UINT128 "
    "HAVE_PROGRAM_INVOCATION_NAME HAVE_SECURE_GETENV HAVE_STRUCT_TIMESPEC HAVE___BUILTIN_FFS "
    "HAVE___BUILTIN_FFSLL"
)


def call(*command: str | Path, **options) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))[:200]} failed:\n{done.stderr}")
    return done.stdout


def download(work: Path) -> None:
    """From the machine's own mirror, with lists of its own, and so with every dependency."""
    mirror = re.search(r"'(\S+/debian)/dists/", call("apt-get", "update", "--print-uris"))
    if not mirror:
        sys.exit("apt knows no Debian mirror. Run this on Debian, or in a container of it.")
    for folder in ("lists/partial", "cache/archives/partial", "parts"):
        (work / folder).mkdir(parents=True)
    (work / "status").touch()
    sources = (("deb", RELEASE), ("deb", NEWER), ("deb-src", NEWER))
    lines = (f"{kind} [signed-by={KEYRING}] {mirror[1]} {suite} main\n" for kind, suite in sources)
    (work / "sources.list").write_text("".join(lines))
    places = {
        "Etc::sourcelist": "sources.list",
        "Etc::sourceparts": "parts",
        "State::lists": "lists",
        "State::status": "status",
        "Cache": "cache",
    }
    apt = ["apt-get", "-qq", "-oAcquire::Retries=3"]
    apt += [f"-oDir::{name}={work / place}" for name, place in places.items()]
    fetch = ("--download-only", "--target-release", NEWER)
    call(*apt, "update", "--error-on=any")
    call(*apt, "install", "--yes", "--no-install-recommends", *fetch, *PACKAGES)
    call(*apt, "source", *fetch, "mesa", cwd=work)


def build_intel_shim(work: Path, root: Path) -> None:
    archive, parts = next(work.glob("mesa_*.orig.tar.?z")), [f"*/{it}" for it in SHIM_FOLDERS]
    matching = ("--wildcards", "--no-wildcards-match-slash", "--strip-components=1")
    call("tar", "-xf", archive, *matching, *parts, cwd=work)
    source, made = work / "src", work / "src/intel/dev"
    with_mako = {"env": os.environ | {"PYTHONPATH": str(root / "usr/lib/python3/dist-packages")}}
    for script, *arguments in (
        ("gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c"),
        ("intel_device_info_gen_h.py", "intel_device_info_gen.h"),
    ):
        call(sys.executable, script, *arguments, cwd=made, **with_mako)
    no_json = work / "no_json.c"  # only for devices that a file describes
    no_json.write_text("_Bool intel_device_info_from_json(const char *p, void *d) { return 0; }")
    files = [source / at / f"{it}.c" for at, names in SHIM_SOURCES.items() for it in names.split()]
    headers = (work / "include", source, source / "intel", made, source / "util")
    call(
        *("cc", "-O1", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-ffunction-sections"),
        *("-fdata-sections", "-Wl,--gc-sections", "-idirafter", root / "usr/include"),
        *(f"-D{it}" for it in SHIM_DEFINES.split()),
        *(f"-I{it}" for it in (*headers, root / "usr/include/libdrm")),
        *(*files, made / "intel_wa.c", no_json, root / LIBRARIES / "libdrm.so.2"),
        *("-ldl", "-lpthread", "-o", root / LIBRARIES / "libintel_noop_drm_shim.so"),
    )


def install(root: Path) -> None:
    for tool in ("apt-get", "cc"):
        if not shutil.which(tool):
            sys.exit(f"There is no {tool}. This needs Debian on x86-64, with a C compiler.")
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        download(work)
        for package in work.glob("cache/archives/*.deb"):
            call("dpkg-deb", "--extract", package, root)
        build_intel_shim(work, root)


def command(root: Path, target: str, program: str) -> tuple[list[str], dict[str, str]]:
    """How to start a binary on a target, and its environment."""
    vendor, _, chip = target.partition(":")
    (shim, driver, variable), libraries = VENDORS[vendor], root / LIBRARIES
    environment = {name: it for name, it in os.environ.items() if name != "LD_LIBRARY_PATH"}
    environment |= {
        "VK_DRIVER_FILES": str(root / f"usr/share/vulkan/icd.d/{driver}_icd.json"),
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    return [
        str(libraries / "ld-linux-x86-64.so.2"),  # the drivers need their own, newer C library
        *("--library-path", f"{libraries}:/{LIBRARIES}"),
        *("--preload", str(libraries / f"lib{shim}_noop_drm_shim.so")),
        *("--argv0", program, program),
    ], environment | ({variable: chip} if variable else {})


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder]:
            install(Path(folder).resolve())
        case [folder, target, program, *arguments] if target.partition(":")[0] in VENDORS:
            start, own = command(Path(folder).resolve(), target, shutil.which(program) or program)
            os.execve(start[0], start + arguments, own)
        case _:
            sys.exit(__doc__)
