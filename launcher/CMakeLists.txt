# Builds and installs the `memwhy` command. The installer writes its own Python into the #! line of
# main.py, where memwhy.c reads it.
if(NOT SKBUILD_SCRIPTS_DIR)
  set(SKBUILD_SCRIPTS_DIR bin)
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  install(PROGRAMS main.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME memwhy)
  return()
endif()

add_executable(launcher memwhy.c)
set_target_properties(launcher PROPERTIES OUTPUT_NAME memwhy C_STANDARD 11)
target_compile_definitions(launcher PRIVATE _GNU_SOURCE)
target_compile_options(launcher PRIVATE -O2 -Wall -Wextra $<$<BOOL:${MEMWHY_WERROR}>:-Werror>)

# Linked statically, it loads nothing that LD_PRELOAD names for the job, and runs on any libc.
include(CheckCSourceCompiles)
set(CMAKE_REQUIRED_LINK_OPTIONS -static)
check_c_source_compiles("int main(void) { return 0; }" has_static_libc)
if(has_static_libc)
  target_link_options(launcher PRIVATE -static -s -Wl,--gc-sections)
endif()

install(TARGETS launcher RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
install(PROGRAMS main.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME .memwhy-main)
