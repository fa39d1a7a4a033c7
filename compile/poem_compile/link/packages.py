"""What CMake and pkg-config need to find the standalone library. Paths are relative, so the folder can be moved."""

from poem_runtime import kinds
from poem_runtime.format.manifest import Manifest

BUILD_FILE = kinds.beginning("a generated build file", rf"# [^\n]* compiled by {kinds.MARK}")

# For each architecture, its pointer size and a pattern for CMake's names of the processors that can run it.
_PROCESSORS = {"x86_64": (8, "x86_64|amd64|AMD64"), "aarch64": (8, "aarch64|arm|ARM"), "armv7": (4, "aarch64|arm|ARM")}


def cmake_package(manifest: Manifest) -> str:
    name, (pointer_bytes, processors) = manifest.prefix, _PROCESSORS[manifest.architecture]
    return f"""\
# A network compiled by {kinds.MARK} for {manifest.target}. Link with {name}::static or {name}::shared.
if(NOT CMAKE_SIZEOF_VOID_P EQUAL {pointer_bytes} OR NOT "${{CMAKE_SYSTEM_PROCESSOR}}" MATCHES "^$|{processors}")
  set({name}_FOUND FALSE)
  set({name}_NOT_FOUND_MESSAGE
    "{name} is for {manifest.architecture}, unlike this build; compile it with another --target")
elseif(NOT TARGET {name}::static)
  include(CMakeFindDependencyMacro)
  find_dependency(Threads)
  add_library({name}::static STATIC IMPORTED)
  add_library({name}::shared SHARED IMPORTED)
  set_target_properties({name}::static PROPERTIES IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/lib{name}.a")
  set_target_properties({name}::shared PROPERTIES
    IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/lib{name}.so" IMPORTED_SONAME lib{name}.so)
  set_target_properties({name}::static {name}::shared PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}" INTERFACE_LINK_LIBRARIES Threads::Threads)
endif()
"""


def pkg_config(manifest: Manifest) -> str:
    return f"""\
# A network compiled by {kinds.MARK} for {manifest.target}.
Name: {manifest.prefix}
Description: A point-cloud network for {manifest.architecture}
Version: {manifest.id}
Cflags: -I${{pcfiledir}}
Libs: -L${{pcfiledir}} -l{manifest.prefix} -pthread
"""
