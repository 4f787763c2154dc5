"""Install a software Vulkan driver and Khronos's checking tools into a folder, without root.

Beside conda-forge's own files, the folder gets these, which the Makefile and the tests name:

    lavapipe.json   the driver's manifest, under the same name on every processor
    layers/         the validation layer's manifest
    loader/         the Vulkan loader and the C++ runtime: a library path that shadows no more
"""

import argparse
import asyncio
import json
from pathlib import Path

import rattler

CHANNEL = "conda-forge"
PACKAGES = (
    "mesa-lavapipe >=26",  # the first with cooperative matrices
    "libvulkan-loader",
    "vulkan-validation-layers",
    "spirv-tools",
)
# A process has one C++ runtime. NumPy would bring in the system's, which on Debian 12 is too old
# for the validation layer, and the loader then goes on without the layer and without a word.
LOADER_LIBRARIES = ("libvulkan.so.1", "libstdc++.so.6", "libgcc_s.so.1")


async def install_packages(folder: Path) -> None:
    records = await rattler.solve(
        [CHANNEL], PACKAGES, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, folder, show_progress=False)


def copy_manifest(source: Path, target: Path, section: str, libraries: Path) -> None:
    """Name the library by its full path: a bare name is looked for only on the library path."""
    manifest = json.loads(source.read_text("utf-8"))
    library = libraries / Path(manifest[section]["library_path"]).name
    manifest[section]["library_path"] = str(library)
    target.parent.mkdir(exist_ok=True)
    target.write_text(json.dumps(manifest, indent=2), "utf-8")


def add_entry_points(folder: Path) -> None:
    libraries, manifests = folder / "lib", folder / "share" / "vulkan"
    (driver,) = (manifests / "icd.d").glob("lvp_icd*.json")
    copy_manifest(driver, folder / "lavapipe.json", "ICD", libraries)
    layer = manifests / "explicit_layer.d" / "VkLayer_khronos_validation.json"
    copy_manifest(layer, folder / "layers" / layer.name, "layer", libraries)
    (folder / "loader").mkdir(exist_ok=True)
    for name in LOADER_LIBRARIES:
        link = folder / "loader" / name
        link.unlink(missing_ok=True)
        link.symlink_to(Path("..", "lib", name))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    print(f"Installing {', '.join(PACKAGES)} from {CHANNEL} into {folder}", flush=True)
    asyncio.run(install_packages(folder))
    add_entry_points(folder)


if __name__ == "__main__":
    main()
