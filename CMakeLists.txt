cmake_minimum_required(VERSION 3.18)
project(memwhy_tracer LANGUAGES C)

add_subdirectory(launcher)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(STATUS "Recording needs Linux: building memwhy without its tracer")
  return()
endif()

option(MEMWHY_WERROR "Treat warnings as errors" OFF)
include(CheckIPOSupported)
check_ipo_supported(RESULT has_lto)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ${has_lto})
include(CheckFunctionExists)
check_function_exists(dlsym has_merged_libc)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS tracer/*.c)
list(FILTER sources EXCLUDE REGEX "hooks/new\\.c$")
add_library(memwhy MODULE ${sources})
add_library(memwhy-portable MODULE ${sources})
add_library(memwhy-new MODULE ${sources} tracer/hooks/new.c)

foreach(target memwhy memwhy-portable memwhy-new)
  target_include_directories(${target} PRIVATE tracer)
  target_compile_definitions(${target} PRIVATE _GNU_SOURCE)
  # Fortified headers would redefine the functions that the tracer stands in for.
  target_compile_options(${target} PRIVATE -O2 -Wall -Wextra -U_FORTIFY_SOURCE -fno-plt
    -fno-strict-aliasing -fasynchronous-unwind-tables $<$<BOOL:${MEMWHY_WERROR}>:-Werror>)
  # Lazy binding would run the loader inside malloc. Fewer segments and symbols load faster.
  target_link_options(${target} PRIVATE -Wl,-z,now -Wl,-z,noseparate-code -Wl,-z,norelro
    -Wl,--as-needed -Wl,-Bsymbolic-functions -nostartfiles
    -Wl,--version-script=${PROJECT_SOURCE_DIR}/tracer/gpu/versions.map)
  # A symbol's version is asked for in assembly, which reaches only one partition.
  target_link_options(${target} PRIVATE $<$<C_COMPILER_ID:GNU>:-flto-partition=one>)
  # Before glibc 2.34 these two are needed. Since then they are empty, and only slow each start.
  if(NOT target STREQUAL "memwhy" OR NOT has_merged_libc)
    target_link_libraries(${target} PRIVATE -Wl,--no-as-needed -l:libdl.so.2 -l:libpthread.so.0)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION memwhy)
endforeach()

include(src/memwhy/holders/scan/scan.cmake)
